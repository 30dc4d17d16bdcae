"""`Fit.verify`: a fit against the oracle, on the user's rows and where they lie."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats, namespace
from gdjax.core.losses import Loss
from gdjax.core.objective import cost
from gdjax.core.sparse import Entries
from gdjax.data.block import Block
from gdjax.data.compact import densely
from gdjax.data.dataset import BLOCK_CELLS, HEIGHTS, Dataset
from gdjax.data.devices import float64_on
from gdjax.data.hosts import together
from gdjax.design.scaling import survey_all
from gdjax.design.terms import Terms
from gdjax.linalg.double_double import rounded
from gdjax.model.inputs import width_of
from gdjax.model.result import Fit
from gdjax.solvers.large.choice import is_large
from gdjax.solvers.least_squares import LeastSquares, least_squares
from gdjax.solvers.problem import CONVERGED, Problem, Specification
from gdjax.verify.audit import Audit, Check, Reference
from gdjax.verify.fit.balance import balance
from gdjax.verify.fit.classes import class_checks
from gdjax.verify.fit.minimum import minimum
from gdjax.verify.fit.oracle import Evaluation, Oracle, sparse_survey, stays_sparse, total
from gdjax.verify.gradient.check import check_gradient

SLACK = 1e-9  # the relative error allowed to the default least-squares fit, which aims for 1e-10
TINY = 2.0**-70  # in a column this small, float32's subnormals count, and XLA reads them as 0
LONGEST_SUM = HEIGHTS[1]  # rows that a device adds up before its partial sums are paired
CUSTOM_ROWS = 256  # on which the gradient of the user's own loss is checked
LIKELIHOOD_SIZE = 1e-3  # a likelihood's J near 0 has only the digits of a number this large
SMALLEST_TERM = 1e-4  # as a share of y: if all terms are smaller, they are judged at this size


def verify_fit(
    fit: Fit, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None
) -> Audit:
    """Check a fit on the rows, weights and offset that it was made from, in flat memory.

    In a table, y defaults to the fitted targets. In a cluster, every host passes its own rows.
    """
    with together(False) as gather, np.errstate(all="ignore"):
        rows = fit.rows_of(X, y, weights, offset)
        dataset = Dataset(rows, width_of(rows, fit.model.design.terms), None, gather)
        if not dataset.placement and fit.device != "cpu":
            used = [each for each in jax.local_devices() if fit.device.endswith(each.device_kind)]
            dataset = replace(dataset, devices=used)
        return audit(fit, dataset)


def audit(fit: Fit, dataset: Dataset) -> Audit:
    """The oracle reads the rows on the host. What it checks runs where `dataset` places it."""
    dataset.sample(1)  # refuses a source with no rows
    # Short blocks keep the bound on the oracle's sums small.
    host = replace(dataset, width=max(dataset.width, BLOCK_CELLS // HEIGHTS[0]), devices=[])
    if sparse := stays_sparse(fit, dataset.sample(1)):
        host = replace(host, width=BLOCK_CELLS // HEIGHTS[0], output=len(fit.theta))
    oracle = Oracle(
        fit, host, sparse_survey(host, fit) if sparse else survey_all(host, fit.model.loss)
    )
    if not np.isfinite(fit.theta).all():
        return Audit("the fit", (Check("theta", "", "wrong", note="it is not finite"),))
    if fit.model.loss.per_class:
        (*checks, of_theta), rows = class_checks(oracle)
        return _concluded(fit, dataset, [*checks, _unless_short(fit, of_theta)], rows)
    theta = oracle.scaled(fit.theta)
    here = oracle.at(theta, minimise=True)
    away = oracle.at(theta + _nudge(oracle), minimise=False)

    checks = [_gradient(dataset, away, sparse)]
    predictions = _predictions(oracle, theta)
    # Judge θ strictly if it is the default solver's answer, or if `predict` uses another θ.
    strict = predictions.verdict == "wrong"
    if fit.loss == "squared" and not is_large(dataset, fit.model.design.terms) and not sparse:
        design, loss = fit.model.design, fit.model.loss
        wanted = Specification(design.terms, fit.intercept, loss, fit.l2, fit.l1, fit.standardize)
        again = least_squares(Problem.of(dataset, wanted))
        checks.append(_compressed_cost(again, away))
        default = oracle.scaled(again.problem.design.theta(again.iterates[-1].tau))
        strict |= not again.problem.penalty.applies and np.allclose(
            default, theta, rtol=SLACK / 10, atol=0
        )
    checks += [
        _cost(here),
        predictions,
        _unless_short(fit, balance(here) if fit.model.loss.kinked else _theta(here, strict)),
    ]
    return _concluded(fit, dataset, checks, here.rows)


def _concluded(fit: Fit, dataset: Dataset, checks: list[Check], rows: int) -> Audit:
    notes = []
    if rows != fit.rows:
        note = f"the fit used {fit.rows:,} rows, but {rows:,} were given"
        checks.append(Check("rows", "count", "wrong", note=note))
    if any(check.verdict == "wrong" for check in checks if check.name in ("cost", "rows")):
        notes.append("Are these the rows, targets and weights that the fit was made from?")
    return Audit(f"the fit, on {rows:,} rows on {dataset.device}", tuple(checks), tuple(notes))


def _nudge(oracle: Oracle) -> Floats:
    """A move that takes θ clear of the optimum, where a gradient is only noise."""
    loss, p = oracle.fit.model.loss, len(oracle.centre)
    spread = (oracle.survey.spread / oracle.scales)[oracle.inputs :]
    size = 1.0 if loss.linked else loss.delta or np.where(spread > 0, spread, 1)
    return np.random.default_rng(0).uniform(0.5, 1, (p, len(spread))) * size / p


def _places(fit: Fit) -> list[list[str]]:
    targets = [f" of {y!r}" for y in fit.targets] if len(fit.targets) > 1 else [""]
    return [[repr(name) + target for target in targets] for name in fit.names]


def _shifted_cost(
    theta: Array, X: Any, y: Array, w: Array, offset: Array | None, loss: Loss
) -> jax.Array:
    return cost(theta, X, y, w, loss if offset is None else lambda h, y: loss(h + offset, y))


def _autodiff(
    block: Block, theta: Array, scales: Array, weight: Array, *, terms: Terms, loss: Loss
) -> tuple[Any, ...]:
    """Σw·J′(θ) and Σw, by `jax.grad` of the cost."""
    xp = namespace(block.y)  # NumPy scales the rows on the host, and keeps their subnormals
    w = xp.ones(len(block.X)) if block.weights is None else block.weights.astype(float) / weight
    values = xp.concatenate([densely(block.X).astype(float), block.y.astype(float)], axis=1)
    # A row of zero weight may hold anything, so the heaviest row stands in for it.
    values = xp.where(w[:, None] != 0, values, values[w.argmax()][None]) / scales[None]
    x, y = xp.split(values, [block.X.shape[1]], axis=1)
    X = xp.concatenate([xp.ones((1, len(x))), terms.evaluate(x.T, x.T)])[-len(theta) :].T
    one = (slice(None), 0) if y.shape[1] == 1 else ...
    offset = block.offset
    if offset is not None:
        offset = xp.where(w != 0, offset, offset[w.argmax()]).astype(float)
    with jax.enable_x64(True):  # a thread on the host starts without it
        gradient = xp.asarray(jax.grad(_shifted_cost)(theta[one], X, y[one], w, offset, loss))
    return xp.where(w.sum() > 0, gradient.reshape(theta.shape) * w.sum(), 0), w.sum()


def _sparse_autodiff(block: Block, away: Evaluation) -> tuple[Any, ...]:
    """The same on the host, with the oracle's terms as a sparse matrix."""
    block, A, y, w = away.oracle.rows(block)
    if not len(w):
        return 0 * away.theta, 0.0
    entries, one = A.tocoo(), (slice(None), 0) if y.shape[1] == 1 else ...
    # Few shapes are compiled, since entries are added up to a power of two.
    parts = entries.data, np.column_stack(entries.coords)
    extra = [(0, 2 ** entries.nnz.bit_length() - entries.nnz), (0, 0)]
    padded = Entries(*(np.pad(part, extra[: part.ndim]) for part in parts))
    with float64_on():
        X, loss = padded.as_bcoo(*A.shape), away.oracle.fit.model.loss
        gradient = np.asarray(_cost_gradient(away.theta[one], X, y[one], w, block.offset, loss))
    return gradient.reshape(away.theta.shape) * w.sum(), w.sum()


_cost_gradient = jax.jit(jax.grad(_shifted_cost))


def _gradient(dataset: Dataset, away: Evaluation, sparse: bool) -> Check:
    oracle, means, model = away.oracle, away.means, away.oracle.fit.model
    if model.loss.name == "custom":
        return _custom_gradient(away)
    if sparse or min(oracle.scales.min(), oracle.survey.weight) < TINY:
        dataset = replace(dataset, devices=[])
    elif not dataset.placement:
        with float64_on():
            dataset = replace(dataset, devices=list(jnp.zeros(()).devices()))
    arguments = away.theta, oracle.scales, np.float64(oracle.survey.weight)
    if sparse:
        found, weight = total(oracle.dataset, partial(_sparse_autodiff, away=away))
    else:
        terms = model.design.terms
        found, weight = dataset.reduce(_autodiff, *arguments, terms=terms, loss=model.loss)
    error = away.gradient_error + np.sqrt(np.outer(means.diagonal, means.h_error))
    size = np.maximum(means.gradient_size, away.norms * np.sqrt(means.cost_size))
    formula = Reference("hand-derived formula", means.gradient, error, size)
    # The device rounds too, and adds its rows in any order.
    slack = dataset.roundoff * (error / EPS + min(away.rows, LONGEST_SUM) * means.gradient_size)
    return formula.judge("gradient", found / weight, slack, _places(oracle.fit))


def _custom_gradient(away: Evaluation) -> Check:
    """The user's own loss has no formula, so differences on a sample of rows take its place."""
    oracle, against = away.oracle, "differences"
    if not np.isfinite(away.means.cost).all():
        note = "the loss is not finite near θ; a model that was saved or pickled has lost its own"
        return Check("gradient", against, "inconclusive", note=note)
    block, X, y, w = oracle.rows(oracle.dataset.sample(CUSTOM_ROWS))
    loss = oracle.fit.model.loss
    with float64_on():
        if not isinstance(X, np.ndarray):
            X = Entries(X.tocoo().data, np.column_stack(X.tocoo().coords)).as_bcoo(*X.shape)
        rows = X, y[:, 0], w, block.offset, loss
        found = check_gradient(lambda theta: _shifted_cost(theta, *rows), away.theta[:, 0])
    worst = found.worst
    check = Reference(against, worst.differences, worst.tolerance).judge("gradient", worst.gradient)
    return check._replace(verdict=found.verdict, note="" if found.ok else found.diagnosis)


def _compressed_cost(table: LeastSquares, away: Evaluation) -> Check:
    oracle, means = away.oracle, away.means
    X, y = table.as_rows()
    with float64_on():
        found = float(cost(away.theta, X / oracle.term_scales.T, y / oracle.target_scales))
    rows = Reference("cost on the rows", means.cost.sum(), away.cost_error.sum())
    return rows.judge("compressed cost", found, SLACK * rows.value + 4 * rows.error)


def _cost(here: Evaluation) -> Check:
    """The reported J, with its penalty and in the user's units."""
    oracle, means = here.oracle, here.means
    l2, l1, doubt = here.penalty
    penalty = l2 * here.theta**2 / 2 + l1 * abs(here.theta)
    spread = (oracle.survey.spread / oracle.scales)[oracle.inputs :] ** 2
    spread = spread if oracle.fit.intercept else means.target_square
    # A J near 0 is a difference of larger numbers, and has only their digits.
    near, loss = np.sqrt(means.cost_size * spread) + SLACK * spread, oracle.fit.model.loss
    if loss.kinked:
        near = LIKELIHOOD_SIZE * np.sqrt(spread)
    elif loss.linked:
        near = LIKELIHOOD_SIZE * (means.curvature + (0 if loss.dispersion else 1))

    def summed(by_target: Floats) -> float:
        return float((by_target * oracle.target_scales * oracle.target_scales).sum())

    value = summed(means.cost + penalty.sum(axis=0))
    error = summed(here.cost_error + (doubt * penalty).sum(axis=0))
    rows = Reference("cost on the rows", value, error, summed(means.target_square / 2))
    slack = SLACK * summed(means.cost_size + penalty.sum(axis=0) + near) + np.finfo(float).tiny
    return rows.judge("cost", oracle.fit.cost, slack)


def _predictions(oracle: Oracle, theta: Floats) -> Check:
    """`predict` works in the fitted basis, and must describe the same model as θ."""
    model, scale = oracle.fit.model, oracle.target_scales
    beta, targets = abs(rounded(model.beta)), model.design.targets
    underflow = np.spacing(0.0)  # the error of a subnormal θ or prediction

    def sums(block: Block) -> tuple[Any, ...]:
        block, A, y, w = oracle.rows(block)
        h, matrix = A @ theta, model.design.matrix(block.X)
        unsigned = jax.tree.map(abs, matrix)
        size = unsigned.matvec(matrix.placed(beta)).T * targets.scale + abs(targets.centre)
        own = (len(beta) + model.design.terms.degree) * (EPS * size + underflow) / scale
        own += abs(A) @ oracle.scaled(np.full_like(theta, underflow))
        parts = model.linear(block.X) / scale - h, oracle.rounding_of_h(A, theta), own, h, y
        return tuple(w @ part**2 for part in parts)

    gap, error, slack, size, fallback = np.sqrt(total(oracle.dataset, sums))
    product = Reference("product Xθ", size, error, fallback)
    return product.judge("predictions", size + gap, slack)


def _theta(here: Evaluation, strict: bool) -> Check:
    """If `strict`, an error is relative to its own coefficient; else, to the largest term."""
    fit, (best, error) = here.oracle.fit, minimum(here)
    y = 1 if fit.model.loss.linked else np.sqrt(here.means.target_square)
    largest = np.maximum(abs(here.norms * best).max(axis=0), SMALLEST_TERM * y)
    size = largest / np.where(here.norms > 0, here.norms, 1)
    plain = fit.loss == "squared" and not fit.l1
    name = "normal equation" if plain else "Newton step"
    oracle = Reference(name if here.oracle.has_hessian else "each θ's own step", best, error, size)
    slack = SLACK * (abs(best) + SLACK * size) if strict else CONVERGED * size
    return oracle.judge("theta", here.theta, slack, _places(fit))


def _unless_short(fit: Fit, check: Check) -> Check:
    if check.verdict == "wrong" and not fit.converged:
        note = "the run did not converge, so θ is not claimed to be the minimum"
        return check._replace(verdict="inconclusive", note=note)
    return check
