"""Which preconditioner suits a table: the cheapest that may work is tried first."""

from collections.abc import Iterator

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.data.compact import Compact, Sparse
from gdjax.data.dataset import Dataset
from gdjax.design.terms import MOST_FACTORED, Terms
from gdjax.solvers.large.minimum import Found, large_minimum
from gdjax.solvers.large.problem import LargeProblem
from gdjax.solvers.large.wide import all_rows, wide_minimum
from gdjax.solvers.problem import CONVERGED, Extent, Specification
from gdjax.solvers.whiten import SMALL_CELLS

FEW_TERMS = 256  # a terms × terms matrix of up to this many costs next to nothing
FEW_INDICATORS = 8  # so few are as quick to multiply as dense columns
MOST_ARROW_CELLS = 2**26
MOST_WIDE_CELLS = 2**22  # of a compact table that is expanded to be factored by its rows
# Products with the Hessian, where a factorisation can take over and where none can.
FEW_PRODUCTS, MOST_PRODUCTS = 600, 20_000


def is_large(dataset: Dataset, terms: Terms) -> bool:
    """Whether a terms × terms matrix would cost far more than the rows do."""
    if terms.count <= FEW_TERMS:
        return False
    compact = isinstance(dataset.sample(1).X, Compact)
    return compact or terms.count > MOST_FACTORED + 1 or bool(all_rows(dataset, terms.count - 1))


def cannot_compress(dataset: Dataset, terms: Terms) -> bool:
    """Whether the user's own update must be taken on the rows as they are stored."""
    sparse = terms.count > FEW_TERMS and isinstance(dataset.sample(1).X, Sparse)
    return sparse or terms.count > MOST_FACTORED + 1


def judged(dataset: Dataset, wanted: Specification, theta: Floats) -> Found:
    """All that a fit says of a θ that was found in another way."""

    def by(factored: bool) -> Found | None:
        problem = LargeProblem.of(dataset, wanted, factored)
        return large_minimum(problem, theta, Extent(0, None), MOST_PRODUCTS)

    has_errors = wanted.terms.count <= MOST_FACTORED + 1 and not (wanted.l2 or wanted.l1)
    found = (by(factored=True) if has_errors else None) or by(factored=False)
    assert found  # only a factorisation can fail
    return found


def large_estimate(
    dataset: Dataset, wanted: Specification, theta0: Floats | None, extent: Extent
) -> Found | None:
    """None where whitening by a terms × terms factor is as quick, or is the only way to be sure."""
    p = wanted.terms.count
    if p <= FEW_TERMS and dataset.rows_at_hand * p <= SMALL_CELLS:
        return None
    sample = dataset.sample(1)
    can_whiten = p <= MOST_FACTORED + 1
    wide = p > FEW_TERMS and all_rows(dataset, min(p - 1, MOST_FACTORED))
    plain = wanted.loss.quadratic and not wanted.l1 and theta0 is None and extent.steps != 0
    compact = isinstance(sample.X, Compact)
    if wide and plain and (not compact or len(wide.y) * p <= MOST_WIDE_CELLS):
        estimate = wide_minimum(dataset, wide, wanted, extent)
        # Raw powers are what whitening takes most care of.
        if estimate.error <= CONVERGED / 1000 or wanted.terms.degree < 2 or not can_whiten:
            return Found(estimate, None)
        return None
    found = None
    for factored in _methods(sample, wanted, bool(wide)):
        problem = LargeProblem.of(dataset, wanted, factored)
        products = FEW_PRODUCTS if can_whiten else MOST_PRODUCTS
        found = large_minimum(problem, theta0, extent, products) or found
        if found and (found.estimate.error <= CONVERGED or extent.steps is not None):
            return found
    return None if can_whiten else found


def _methods(sample: Block, wanted: Specification, wide: bool) -> Iterator[bool]:
    """For each attempt, whether its Hessians are factored."""
    X, p, loss = sample.X, wanted.terms.count, wanted.loss
    can_whiten, penalised = p <= MOST_FACTORED + 1, bool(wanted.l2 or wanted.l1)
    if not isinstance(X, Compact):
        if not can_whiten or (wide and not wanted.l1):
            yield False
        return
    if p <= FEW_TERMS:
        steady = loss.quadratic or loss.likelihood
        indicators = X.shape[1] - X.stored
        if indicators > max(FEW_INDICATORS, p / 4) and steady and not wanted.l1:
            yield True
        return
    border = p - len(X.exclusive)
    # Without a penalty, standard errors need the factor.
    iterates_first = border > FEW_TERMS and (penalised or wide or not can_whiten)
    if iterates_first and isinstance(X, Sparse):
        yield False
    if can_whiten or p * border <= MOST_ARROW_CELLS:
        yield True
    if not can_whiten and not (iterates_first and isinstance(X, Sparse)):
        yield False
