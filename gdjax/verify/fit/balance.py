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
ON_FIT = 5e-8  # of J: rows this near can together hide no more than that share of it
ROUNDINGS = 1000  # of h, within which a row is also on the fit
BALANCED = 1e-6  # of the weaker force
MOST_VALUES = 2**20  # in the rows on the fit, which ties can make many


def balance(at: Evaluation) -> Check:
    from scipy import sparse

    oracle, theta, q = at.oracle, at.theta, at.oracle.fit.model.loss.parameter
    assert q is not None
    near = ON_FIT * float(at.means.cost[0])
    near += ROUNDINGS * np.finfo(float).eps * float((at.norms * abs(theta)).sum())

    def of_block(block: Block) -> tuple[Floats, Sparse]:
        _, A, y, w = oracle.rows(block)
        residuals = (y - A @ theta)[:, 0]
        on = abs(residuals) <= near
        forces = np.where(on, 0, np.where(residuals > 0, q, q - 1))
        return A.T @ (w * forces), Sparse.of(sparse.csr_array(A[on]).multiply(w[on, None]).tocsr())

    pull, kept, values = np.zeros(len(theta)), [], 0
    for own, rows in oracle.dataset.scan(of_block):
        pull, values = pull + own, values + len(rows.columns)
        kept += [rows] if values <= MOST_VALUES else []
    shares = oracle.dataset.gather((pull, kept, values))
    if sum(share[2] for share in shares) > MOST_VALUES:
        return Check("theta", ORACLE, "inconclusive", note="too many rows lie exactly on the fit")
    free = sparse.vstack([rows.as_scipy() for share in shares for rows in share[1]]).T

    # The penalty pulls too. At a coefficient of 0, l1 may pull with any force up to its own.
    l2, l1 = (part[:, 0] for part in at.penalty[:2])
    zero = abs(at.norms * theta)[:, 0] <= near
    pull = sum(share[0] for share in shares) - l2 * theta[:, 0]
    pull -= np.where(zero, 0, l1 * np.sign(theta[:, 0]))
    ends = [(q - 1, q)] * free.shape[1] + [(-1, 1)] * len(theta)
    free = sparse.hstack([free, sparse.diags_array(np.where(zero, l1, 0))], format="csr")
    # Each term is centred and scaled, so that a column far from 0 hides nothing.
    sizes = np.sqrt(at.means.square) if oracle.fit.intercept else at.norms[:, 0]
    centring = sparse.csr_array(at.centre[:, None]) @ sparse.eye_array(1, len(theta))
    turn = sparse.diags_array(1 / np.where(sizes > 0, sizes, 1))
    turn = turn @ (sparse.eye_array(len(theta)) - centring)
    left = _least_imbalance(turn @ free, turn @ pull, np.array(ends), at.rows)
    error = 2 * at.rounding * abs(turn) @ (at.norms[:, 0] + abs(pull))
    weaker = min(q, 1 - q)
    return Reference(ORACLE, 0.0, error, weaker).judge("theta", left, BALANCED * weaker)


def _least_imbalance(free: Any, pull: Floats, ends: Floats, rows: int) -> Floats:
    """pull + free·u, for the u within its ends that makes it least."""
    from scipy import sparse
    from scipy.optimize import linprog

    gaps = sparse.eye_array(len(pull))
    found = linprog(
        np.append(np.zeros(len(ends)), np.ones(2 * len(pull))),
        A_eq=sparse.hstack([free * rows, gaps, -gaps]),
        b_eq=-pull * rows,
        bounds=np.concatenate([ends, [(0, math.inf)] * (2 * len(pull))]),
    )
    forces = found.x[: len(ends)] if found.success else np.zeros(len(ends))
    return np.asarray(pull + free @ forces.clip(*ends.T))
