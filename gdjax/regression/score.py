"""How well a fitted model predicts any rows."""

from typing import Any, NamedTuple

import numpy as np

from gdjax.core.losses import Loss, squared
from gdjax.extended import Array, Wide, matmul, rounded
from gdjax.regression.basis import Basis, combine
from gdjax.regression.gram import root_weights, row_squares
from gdjax.regression.model import Model
from gdjax.regression.surface import Tally, differentiate
from gdjax.regression.survey import SAMPLE_ROWS, survey, survey_all
from gdjax.rows.block import Block, Rows
from gdjax.rows.devices import Sums
from gdjax.rows.passes import Passes


class Score(NamedTuple):
    """With several targets, the first three are arrays."""

    r2: Any  # of the mean response, about the mean of these rows' y
    rmse: Any
    loss: Any  # the mean, without any penalty
    rows: int
    left_out: int  # for a missing value or an unseen category


def misses(block: Block, basis: Basis, beta: Wide, pivot: Array, loss: Loss, cuts: int) -> Sums:
    """Sums over rows of the scaled targets. `pivot` (k,) is near their mean."""
    block = basis.weighed(block)
    h = rounded(combine(basis.expand(block.X, cuts > 0), beta, cuts))
    y, root = basis.targets.apply(block.y, exact=False), root_weights(block)
    centred, missed = (y - pivot[:, None]) * root[None], (y - loss.mean(h)) * root[None]
    sums = (matmul(root, root), matmul(centred, root), row_squares(centred), row_squares(missed))
    tally = () if loss is squared else differentiate(h[0], block, pivot[0], loss, False)[:1]
    return ((root != 0).sum(), *sums, *tally)


def score(model: Model, rows: Rows) -> Score:
    targets, loss, k = model.basis.targets, model.loss, len(rows.targets)
    passes = Passes(rows, model.width).exact
    with np.errstate(all="ignore"):
        found = survey(passes.sample(SAMPLE_ROWS)) or survey_all(passes, loss)
        arguments = model.basis, model.beta, (found.mean[-k:] - targets.centre) / targets.scale
        sums = passes.sum(misses, *arguments, loss=loss, cuts=model.cuts)
        count, weight, centred, squares, missed, *rest = sums
        tally = Tally(*rest[0]) if rest else None
        if not np.isfinite(missed).all() or (tally and tally.outside):
            survey_all(passes, loss)  # raises if the rows are at fault
        scatter = squares - centred**2 / weight
        r2 = np.where(scatter > 0, 1 - missed / scatter, missed == 0)
        rmse = np.sqrt(missed / weight) * targets.scale
        mean_loss = np.array([tally.loss / weight]) if tally else rmse**2 / 2
    figures = [float(each[0]) if k == 1 else each for each in (r2, rmse, mean_loss)]
    return Score._make([*figures, int(count), rows.left_out.missing + rows.left_out.unseen])
