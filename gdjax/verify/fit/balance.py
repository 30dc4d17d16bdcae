"""Whether θ minimises a quantile's cost, by the condition that solves its linear programme.

A row above the fit pulls it up with the force q, and a row below pulls it down with 1 − q. A row on
the fit may pull with any force between those. θ is a minimum only if the forces can balance.
"""

import math
from typing import Any

import numpy as np

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.data.compact import Sparse
from gdjax.verify.audit import Check, Reference
from gdjax.verify.fit.oracle import Evaluation

ORACLE = "linear programme"
NEAR_ENOUGH = 1e-7  # the share of J by which it may be above its minimum
ON_FIT = 1e-5  # of J: rows this near may choose their force, at the cost of their residual
LEAST_SIZE = 1e-6  # of a prediction's terms: a smaller J has lost digits to their rounding
IMBALANCE_PRICE = 0.1  # the share of J that an imbalance as large as the weaker force counts as
MOST_VALUES = 2**20  # in the rows on the fit, which ties can make many


def balance(at: Evaluation) -> Check:
    from scipy import sparse

    oracle, theta, q = at.oracle, at.theta, at.oracle.fit.model.loss.parameter
    assert q is not None
    size = float(at.means.cost[0] + LEAST_SIZE * (at.norms * abs(theta)).sum()) or 1.0
    near = ON_FIT * size

    def of_block(block: Block) -> tuple[Floats, tuple[Sparse, Floats]]:
        _, A, y, w = oracle.rows(block)
        w = w / oracle.survey.share
        residuals = (y - A @ theta)[:, 0]
        on = abs(residuals) <= near
        forces = np.where(on, 0, np.where(residuals > 0, q, q - 1))
        rows = Sparse.of(sparse.csr_array(A[on]).multiply(w[on, None]).tocsr())
        return A.T @ (w * forces), (rows, (w * residuals)[on])

    pull, kept, values = np.zeros(len(theta)), [], 0
    for own, rows in oracle.dataset.scan(of_block):
        pull, values = pull + own, values + len(rows[0].columns) + len(rows[1])
        kept += [rows] if values <= MOST_VALUES else []
    shares = oracle.dataset.gather((pull, kept, values))
    if sum(share[2] for share in shares) > MOST_VALUES:
        return Check("theta", ORACLE, "inconclusive", note="too many rows lie exactly on the fit")
    on_fit, residuals = zip(*(rows for share in shares for rows in share[1]), strict=True)
    free = sparse.vstack([rows.as_scipy() for rows in on_fit]).T

    # The penalty pulls too. At a coefficient of 0, l1 may pull with any force up to its own.
    l2, l1 = (part[:, 0] for part in at.penalty[:2])
    zero = abs(at.norms * theta)[:, 0] <= near
    pull = sum(share[0] for share in shares) - l2 * theta[:, 0]
    pull -= np.where(zero, 0, l1 * np.sign(theta[:, 0]))
    ends = np.repeat([(q - 1, q), (-1, 1)], [free.shape[1], len(theta)], axis=0)
    free = sparse.hstack([free, sparse.diags_array(np.where(zero, l1, 0))], format="csr")
    # Each term is centred and scaled, so that a column far from 0 hides nothing.
    sizes = np.sqrt(at.means.square) if oracle.fit.intercept else at.norms[:, 0]
    centring = sparse.csr_array(at.centre[:, None]) @ sparse.eye_array(1, len(theta))
    turn = sparse.diags_array(1 / np.where(sizes > 0, sizes, 1))
    turn = turn @ (sparse.eye_array(len(theta)) - centring)
    # Weak duality: J is above its minimum by at most what the chosen forces fail to claim.
    gains = np.append(np.concatenate(residuals), -np.where(zero, l1, 0) * theta[:, 0])
    price = IMBALANCE_PRICE * size / min(q, 1 - q)
    free, pull = turn @ free * price, turn @ pull * price
    forces = _best_forces(free, pull, ends, gains, at.rows / size)
    gap = (gains[:, None] * ends).max(axis=1).sum() - gains @ forces
    gap += abs(pull + free @ forces).max()
    error = at.rounding * price * (abs(turn) @ at.norms).max()
    return Reference(ORACLE, size, error).judge("theta", size + gap, NEAR_ENOUGH * size)


def _best_forces(free: Any, pull: Floats, ends: Floats, gains: Floats, scale: float) -> Floats:
    """The u within its ends that makes ‖pull + free·u‖₁ − gains·u least."""
    from scipy import sparse
    from scipy.optimize import linprog

    gaps = sparse.eye_array(len(pull))
    found = linprog(
        np.append(-gains * scale, np.ones(2 * len(pull))),
        A_eq=sparse.hstack([free * scale, gaps, -gaps]),
        b_eq=-pull * scale,
        bounds=np.concatenate([ends, [(0, math.inf)] * (2 * len(pull))]),
    )
    return np.asarray(found.x[: len(ends)].clip(*ends.T) if found.success else 0 * gains)
