"""How well a fitted model predicts any rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Array, matmul
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Source
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.scaling import SURVEY_ROWS, check_rows, survey, survey_all
from gdjax.linalg.double_double import DoubleDouble
from gdjax.model.predictor import Predictor
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.gram import root_weights, row_squares
from gdjax.solvers.problem import LossSums


class Score(NamedTuple):
    """With several targets, the first three are arrays."""

    r2: Any  # as `Fit.r2`, on these rows
    rmse: Any
    loss: Any  # the mean, without any penalty
    rows: int
    left_out: int  # for a missing value or an unseen category


class Misses(NamedTuple):
    """Weighted sums over rows, of the scaled targets."""

    rows: Array  # not weighted
    weight: Array
    centred: Array  # of y less a pivot near its mean, (k,)
    squares: Array  # of that, squared
    missed: Array  # of y less the mean response, squared
    of_loss: Array | None  # `LossSums` as a vector; None for the squared loss, half of `missed`


def misses(
    block: Block, design: Design, beta: DoubleDouble, pivot: Array, loss: Loss, slices: int
) -> Misses:
    block = design.weighed(block)
    h = design.values(block.X, beta, slices)
    y, root = design.targets.apply(block.y, exact=False), root_weights(block)
    mean = loss.mean(h if block.offset is None else h + block.offset[None])
    centred, missed = (y - pivot[:, None]) * root[None], (y - mean) * root[None]
    of_loss = None if loss.quadratic else differentiate(h[0], block, pivot[0], loss, False).sums
    sums = matmul(root, root), matmul(centred, root), row_squares(centred), row_squares(missed)
    return Misses((root != 0).sum(), *sums, of_loss)


def _targets(block: Block) -> Block:
    return block._replace(X=block.y[:, :0])


def score(model: Predictor, source: Source) -> Score:
    targets, loss, k = model.design.targets, model.loss, len(source.targets)
    dataset = model.sized(Dataset(source, 1)).exact
    with np.errstate(all="ignore"):
        if not (found := survey(_targets(dataset.sample(SURVEY_ROWS)))):
            check_rows(dataset, loss)
            found = survey_all(dataset.changed(partial(map, _targets)), loss)
        pivot = found.mean if model.centres_r2 else np.zeros(k)
        arguments = model.design, model.beta, (pivot - targets.centre) / targets.scale
        sums = dataset.reduce(misses, *arguments, loss=loss, slices=model.slices)
        of_loss = None if sums.of_loss is None else LossSums(*sums.of_loss)
        if not np.isfinite(np.asarray(sums.missed)).all() or (of_loss and of_loss.outside):
            check_rows(dataset, loss)  # raises if the rows are at fault
        scatter = sums.squares - sums.centred**2 / sums.weight if model.centres_r2 else sums.squares
        r2 = np.where(scatter > 0, 1 - sums.missed / scatter, sums.missed == 0)
        rmse = np.sqrt(sums.missed / sums.weight) * targets.scale
        mean_loss = np.array([of_loss.loss / sums.weight]) if of_loss else rmse**2 / 2
    figures = [float(each[0]) if k == 1 else each for each in (r2, rmse, mean_loss)]
    return Score._make([*figures, int(sums.rows), source.left_out.missing + source.left_out.unseen])
