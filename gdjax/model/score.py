"""How well a fitted model predicts any rows."""

from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.arrays import matmul
from gdjax.core.losses import Loss, squared
from gdjax.data.block import Block, Source
from gdjax.data.dataset import Dataset
from gdjax.data.devices import Sums
from gdjax.design.design import Design, combine
from gdjax.design.scaling import SAMPLE_ROWS, survey, survey_all
from gdjax.linalg.double_double import DoubleDouble, rounded
from gdjax.model.predictor import Predictor
from gdjax.solvers.evaluate import Tally, differentiate
from gdjax.solvers.gram import root_weights, row_squares


class Score(NamedTuple):
    """With several targets, the first three are arrays."""

    r2: Any  # of the mean response, about the mean of these rows' y
    rmse: Any
    loss: Any  # the mean, without any penalty
    rows: int
    left_out: int  # for a missing value or an unseen category


def misses(
    block: Block, design: Design, beta: DoubleDouble, pivot: Array, loss: Loss, slices: int
) -> Sums:
    """Sums over rows of the scaled targets. `pivot` (k,) is near their mean."""
    block = design.weighed(block)
    h = rounded(combine(design.expand(block.X, slices > 0), beta, slices))
    y, root = design.targets.apply(block.y, exact=False), root_weights(block)
    centred, missed = (y - pivot[:, None]) * root[None], (y - loss.mean(h)) * root[None]
    sums = (matmul(root, root), matmul(centred, root), row_squares(centred), row_squares(missed))
    tally = () if loss is squared else differentiate(h[0], block, pivot[0], loss, False)[:1]
    return ((root != 0).sum(), *sums, *tally)


def score(model: Predictor, rows: Source) -> Score:
    targets, loss, k = model.design.targets, model.loss, len(rows.targets)
    dataset = Dataset(rows, model.width).exact
    with np.errstate(all="ignore"):
        found = survey(dataset.sample(SAMPLE_ROWS)) or survey_all(dataset, loss)
        arguments = model.design, model.beta, (found.mean[-k:] - targets.centre) / targets.scale
        sums = dataset.reduce(misses, *arguments, loss=loss, slices=model.slices)
        count, weight, centred, squares, missed, *rest = sums
        tally = Tally(*rest[0]) if rest else None
        if not np.isfinite(missed).all() or (tally and tally.outside):
            survey_all(dataset, loss)  # raises if the rows are at fault
        scatter = squares - centred**2 / weight
        r2 = np.where(scatter > 0, 1 - missed / scatter, missed == 0)
        rmse = np.sqrt(missed / weight) * targets.scale
        mean_loss = np.array([tally.loss / weight]) if tally else rmse**2 / 2
    figures = [float(each[0]) if k == 1 else each for each in (r2, rmse, mean_loss)]
    return Score._make([*figures, int(count), rows.left_out.missing + rows.left_out.unseen])
