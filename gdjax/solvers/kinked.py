"""The minimum of a quantile's loss in few passes, by narrowing its smoothing on ever fewer rows.

A row far from the fit stays on its side of it, where its loss is linear in θ. So the far rows are
summed once, and only the near ones are kept (Portnoy and Koenker's screening). A last pass
checks that no far row has crossed the fit.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.core import solver
from gdjax.core.narrowing import LAST_WIDTH, STAGE_LIMIT, Narrowing, Path, Solved, Stage
from gdjax.core.preconditioned import Point
from gdjax.data.block import Block, joined
from gdjax.data.shards import row_cells
from gdjax.design.design import combine
from gdjax.linalg.double_double import Precise, rounded
from gdjax.solvers.evaluate import Evaluation, Evaluator, differentiate
from gdjax.solvers.host_newton import Run, Start, descend, evaluated

SAMPLE_NARROWING = 8  # J over the width at which a sample has told what it can
SAMPLE_CURVED = 32  # or rows within the width for each term
SCREENED_ROWS = 2**13  # fewer take no longer to evaluate than a step does
KEPT_SHARE, KEPT_CELLS = 1 / 4, 2**24  # the most that is worth keeping
NEAR_WIDTHS = 3  # beyond which a row's smoothed loss is all but a line
USUALLY_KEPT = 4  # times the share of the rows that have curvature
WIDENING = 4  # of what counts as near, after a far row has crossed the fit
CHECKED_WIDTHS = 1000  # a smoothing so much wider than the last hides the rounding of a residual
CROSSED = 1e-3  # of one row's part in the gradient


@dataclass(frozen=True, kw_only=True)
class _Screened(Evaluator):
    """A pass over the near rows, to which the far ones add a linear function."""

    far: Evaluation  # their part of the mean loss, with the sums of all the rows

    def __call__(self, beta: Precise, second: bool) -> Evaluation:
        near, far = super().__call__(beta, second), self.far
        share = near.sums.weight / far.sums.weight
        move = self.problem.whitening.factor @ rounded(beta + -far.beta)
        return near._replace(
            loss=share * near.loss + far.loss + float(np.vdot(far.gradient, move)),
            gradient=share * near.gradient + far.gradient,
            hessian=None if near.hessian is None else share * near.hessian,
        )


@dataclass
class _Stages:
    """Narrowing on some rows, which remembers its last evaluation."""

    evaluate: Evaluator
    rows: float
    unit: float
    last: Evaluation

    def _minimise(self, stage: Stage, point: Point) -> Solved:
        evaluate = replace(self.evaluate, loss=self.evaluate.problem.loss.smoothed(stage.width))
        run = descend(evaluate, evaluated(evaluate, point, True), self.unit, 0.0, stage=stage)
        self.last, end = run.evaluation, run.points[-1]
        cost, coordinates = np.float64(run.costs[-1]), evaluate.problem.coordinates
        if coordinates.penalty.l1 is None:  # or θ would keep the rounding of a start far away
            end = Point(end.z, coordinates.tau @ end.z + coordinates.design.offset)
        return Solved(end, np.linalg.norm(end.z), cost, len(run.points) - 1, run.status)

    def init(self, start: Start) -> Path:
        size, cost = np.linalg.norm(start.point.z), np.float64(start.cost)
        return Narrowing(self._minimise, self.rows, self.unit).init(start.point, size, cost)

    def step(self, path: Path) -> Path:
        return Narrowing(self._minimise, self.rows, self.unit).step(path)

    def terminate(self, path: Path) -> Any:
        return path.status

    @property
    def curved(self) -> float:
        """The share of the rows within the width."""
        return self.last.sums.curved_share


def kinked_run(evaluate: Evaluator, on_sample: Evaluator | None, point: Point, unit: float) -> Run:
    path = None
    if on_sample:
        start = evaluated(on_sample, point, False)
        stages = _Stages(on_sample, start.evaluation.sums.rows, unit, start.evaluation)
        for path in solver.iterate(stages, stages.init(start), STAGE_LIMIT):
            few = stages.curved * stages.rows < SAMPLE_CURVED * len(point.z)
            if few or path.width * SAMPLE_NARROWING < path.cost:
                break
    start = evaluated(evaluate, path.point if path else point, False)
    stages = _Stages(evaluate, start.evaluation.sums.rows, unit, start.evaluation)
    if path and path.status == solver.RUNNING and start.cost < 2 * path.cost:
        path = path._replace(easing=np.float64(1))
    else:  # the sample was not like the other rows
        path = stages.init(start)

    margin = 1.0
    for path in solver.iterate(stages, path, STAGE_LIMIT):  # noqa: B020
        if path.status == solver.RUNNING and (near := _screened(stages, path, margin)):
            if run := _on_near_rows(evaluate, near, path, margin):
                return run
            margin *= WIDENING
    return _ended(evaluate, path)


def _ended(evaluate: Evaluator, path: Path) -> Run:
    end, error = evaluated(evaluate, path.point, True), math.inf
    if path.status == solver.CONVERGED:
        error = LAST_WIDTH
    # The scores' mean square is known, where the rows on the fit would take sides by rounding.
    q, sums = evaluate.problem.loss.parameter or 0, end.evaluation.sums
    found = end.evaluation._replace(sums=sums._replace(score_squared=q * (1 - q) * sums.weight))
    return Run([end.point], [end.cost], found, error, None, path.status)


def _on_near_rows(evaluate: Evaluator, near: _Stages, path: Path, margin: float) -> Run | None:
    """The rest of the way. None if a row that was left out has crossed the fit."""
    for _ in range(STAGE_LIMIT):
        if (path := near.step(path)).status != solver.RUNNING:
            break
        near = _screened(near, path, margin) or near
    if path.status != solver.CONVERGED:
        return None
    # Gradients show one row that has crossed, where J may be too large to.
    loss = evaluate.problem.loss.smoothed(CHECKED_WIDTHS * path.width)
    whole, screened = (
        evaluated(replace(each, loss=loss), path.point, False).evaluation.gradient
        for each in (evaluate, near.evaluate)
    )
    agree = np.linalg.norm(whole - screened) * near.rows <= CROSSED
    return _ended(evaluate, path) if agree else None


class _Far(NamedTuple):
    loss: Floats
    gradient: Floats  # in z


def _screened(stages: _Stages, path: Path, margin: float) -> _Stages | None:
    """One pass, which keeps the rows that the fit may yet reach. None if they are too many."""
    evaluate, last, rows = stages.evaluate, stages.last, stages.last.sums.rows
    dataset, problem = evaluate.dataset, evaluate.problem
    design, whitening, loss = problem.design, problem.whitening, problem.loss
    if rows < SCREENED_ROWS or last.hessian is None:
        return None
    most = min(KEPT_SHARE * rows, KEPT_CELLS / row_cells(dataset.sample(1)))
    if USUALLY_KEPT * margin * stages.curved * rows > most or any(
        dataset.gather(bool(dataset.placement))
    ):
        return None

    # From here θ drifts along its path, and wanders as the rows within the width take sides.
    here = problem.coordinates.coefficients(path.point)
    ahead = Point(*(at - by * path.width for at, by in zip(path.point, path.slope, strict=True)))
    drift = problem.coordinates.coefficients(ahead).z - here.z
    before = evaluate.far if isinstance(evaluate, _Screened) else None
    wander = np.linalg.pinv(last.hessian, EPS, True) * math.sqrt(stages.curved * rows) / stages.rows

    def of_block(block: Block) -> tuple[Block, _Far]:
        block = block if block.weights is None else block.take(block.weights != 0)
        terms = design.expand(block.X, whitening.slices > 0)
        columns = rounded(combine(terms, whitening.whitener, whitening.slices))
        h, moves = here.z[:, 0] @ columns, wander @ columns
        reach = NEAR_WIDTHS * path.width + abs(drift[:, 0] @ columns)
        reach += np.sqrt(np.einsum("ij,ij->j", moves, moves))
        near = abs(missed := h - block.y[:, 0]) <= margin * reach
        scores = differentiate(h, design.weighed(block), evaluate.pivot, loss, False).scores * ~near
        return block.take(near), _Far(scores @ missed, columns @ scores)

    kept, sums, count = [], [], 0
    for block, far in dataset.scan(of_block):
        if (count := count + len(block.y)) <= most:
            kept.append(block)
        sums.append(far)
    if not 0 < sum(dataset.gather(count)) <= most:
        return None
    far, whole = dataset.total(sums), before.sums if before else last.sums
    value, gradient = float(far.loss) / whole.weight, far.gradient[:, None] / whole.weight
    if before:
        move = whitening.factor @ rounded(here.beta + -before.beta)
        value += before.loss + float(np.vdot(before.gradient, move))
        gradient += before.gradient
    near = dataset.of(joined([block for share in dataset.gather(kept) for block in share]))
    screened = _Screened(near, problem, far=Evaluation(value, gradient, None, whole, here.beta))
    return replace(stages, evaluate=screened)
