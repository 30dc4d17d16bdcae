"""How well a fitted model predicts any rows."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Array, Floats, matmul
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Source
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.scaling import SURVEY_ROWS, check_rows, survey, survey_all
from gdjax.linalg.double_double import DoubleDouble
from gdjax.model.predictor import Predictor
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.gram import root_weights, row_squares
from gdjax.solvers.large.passes import row_weights
from gdjax.solvers.problem import LossSums
from gdjax.solvers.statistics import share_explained


class Score(NamedTuple):
    """With several targets, the first three are arrays."""

    r2: Any  # as `Fit.r2`, on these rows
    rmse: Any
    loss: Any  # the mean, without any penalty
    rows: int
    left_out: int  # for a missing value or an unseen category


class ClassScore(Score):
    """A classifier's. It unpacks as any `Score` does, and has two more figures by name."""

    accuracy: float  # the share of the weight whose most probable class is its own
    auc: float  # the chance that a row of the later class outranks one of the other; two only

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"accuracy": self.accuracy, "auc": self.auc}

    def __repr__(self) -> str:
        return f"Score({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"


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


class _Verdicts(NamedTuple):
    """Weighted sums over rows, whose y is a share for each class."""

    rows: int  # not weighted
    classes: Floats  # of y, (K,)
    squares: float  # of ‖y‖²
    missed: float  # of ‖y − p‖²
    loss: float
    right: float  # of the share of the most probable class


def _class_score(model: Predictor, source: Source) -> ClassScore:
    from scipy.special import log_softmax

    classes = max(2, len(model.reading.classes))

    def judge(block: Block) -> tuple[_Verdicts, Floats]:
        block = model.design.weighed(block)
        h, y, weights = model.linear(block.X), np.asarray(block.y, float), row_weights(block)
        if model.loss.per_class:
            y = 1.0 * (y == np.arange(classes))
        else:
            h = h if block.offset is None else h + block.offset[:, None]
            h, y = np.hstack([0 * h, h]), np.hstack([1 - y, y])
        logs, weighed = log_softmax(h, axis=1), y * weights[:, None]
        sums = _Verdicts(
            len(y),
            weighed.sum(axis=0),
            np.vdot(weighed, y) if (weighed >= 0).all() else np.nan,
            weights @ np.square(y - np.exp(logs)).sum(axis=1),
            -np.vdot(weighed, logs),
            np.take_along_axis(weighed, h.argmax(axis=1)[:, None], 1).sum(),
        )
        ranked = slice(None if classes == 2 else 0)
        return sums, np.column_stack([h[ranked, 1] - h[ranked, 0], weighed[ranked, :2]])

    dataset = model.sized(Dataset(source, 1, devices=[]))
    dataset.sample(1)  # raises if there are no rows
    parts, ranks = zip(*dataset.scan(judge), strict=True)
    sums = dataset.total(parts)
    weight = sums.classes.sum()
    if not (np.isfinite(sums.squares + sums.loss) and weight > 0):
        check_rows(dataset, model.loss)
    scatter = sums.squares - sums.classes @ sums.classes / weight
    r2 = float(share_explained(np.array(sums.missed), scatter))
    left_out = source.left_out.missing + source.left_out.unseen
    rmse = math.sqrt(sums.missed / weight / classes)
    found = ClassScore(r2, rmse, float(sums.loss / weight), int(sums.rows), left_out)
    found.accuracy, found.auc = float(sums.right / weight), _auc(*np.concatenate(ranks).T)
    return found


def _auc(h: Floats, earlier: Floats, later: Floats) -> float:
    """From each row's weight in the two classes. A tie counts as half."""
    if not (earlier.any() and later.any()):
        return math.nan
    places = np.unique(h, return_inverse=True)[1]
    earlier, later = (np.bincount(places, each).astype(float) for each in (earlier, later))
    return float(later @ (earlier.cumsum() - earlier / 2) / earlier.sum() / later.sum())


def score(model: Predictor, source: Source) -> Score:
    if model.loss.labels != "never":
        with np.errstate(all="ignore"):
            return _class_score(model, source)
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
