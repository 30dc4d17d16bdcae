"""Labels in arrays, of groups or of classes, as codes from 0 that all hosts agree on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import Ints
from gdjax.data import shards
from gdjax.data.block import Labels
from gdjax.data.hosts import Gather, alone
from gdjax.data.messages import Plain
from gdjax.errors import DataError

MOST_CLASSES = 10_000
FEW_CLASSES = 20  # so few are classes, however few rows each has


def as_labels(values: Any, name: str) -> NDArray[Any]:
    """(m,), with none missing."""
    labels = shards.whole(values)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise DataError(f"{name} must have shape (m,), with none missing, not {labels.shape}")
    missing = np.fromiter(map(_is_missing, labels), bool) if labels.dtype == object else None
    for row in np.flatnonzero(labels != labels if missing is None else missing)[:1]:
        raise DataError(f"{name} must have shape (m,), with none missing, but row {row} has none")
    return labels


def _is_missing(label: Any) -> bool:
    return label is None or repr(label) == "<NA>" or bool(label != label)


def distinct(labels: NDArray[Any], gather: Gather) -> NDArray[Any]:
    """Of all the hosts, in order."""
    try:
        shares = [share for share in gather(np.unique(labels), "labels") if len(share)]
    except TypeError:
        raise DataError("the labels mix numbers and text, so they have no order") from None
    return np.unique(np.concatenate(shares or [labels]))


def group_codes(values: Any, gather: Gather) -> tuple[Ints, tuple[str, ...]]:
    """Each row's code, and the label of each code."""
    labels = as_labels(values, "the labels")
    travels = gather is not alone and labels.dtype == object
    if travels and not all(isinstance(label, Plain | np.generic) for label in labels):
        labels = np.array(list(map(str, labels)))  # dates and the like travel as text
    known = distinct(labels, gather)
    return np.searchsorted(known, labels.astype(known.dtype)), tuple(map(str, known))


def names_classes(y: Any, labels: Labels) -> bool:
    if labels != "if text" or y is None:
        return labels == "always"
    if getattr(getattr(y, "dtype", None), "kind", "O") not in "OUST":
        return False
    first = np.asarray(y[:1]).ravel()
    return bool(len(first)) and isinstance(first[0], str | bytes)


def plain_classes(known: NDArray[Any]) -> list[Any]:
    """As Python's own numbers or text, which can be saved."""
    return [c if isinstance(c, str | int | float) else str(c) for c in known.tolist()]


def check_classes(classes: Sequence[Any], labels: Labels, rows: int, target: str) -> None:
    shown = ", ".join(map(repr, classes[:6])) + (", …" if len(classes) > 6 else "")
    if len(classes) < 2:
        raise DataError(f"target {target!r} has only one class, {shown}: a fit needs two or more")
    if labels == "if text" and len(classes) > 2:
        raise DataError(
            f"target {target!r} has {len(classes):,} classes ({shown}), and the logistic loss "
            'takes two: use loss="multinomial"'
        )
    if len(classes) > min(MOST_CLASSES, max(FEW_CLASSES, rows / 2)):
        raise DataError(
            f"target {target!r} has {len(classes):,} different values in {rows:,} rows ({shown}), "
            f"so they do not look like classes; there can be up to {MOST_CLASSES:,}"
        )


def class_codes(y: Any, classes: Sequence[Any], weights: Any) -> Ints:
    """Each row's position among the classes. A row of zero weight may have any label."""
    found, inverse = np.unique(as_labels(y, "y"), return_inverse=True)
    position, labels = {label: at for at, label in enumerate(classes)}, plain_classes(found)
    codes = np.array([position.get(label, -1) for label in labels], np.int64)[inverse]
    for row in np.flatnonzero((codes < 0) & counted(weights, len(codes)))[:1]:
        raise DataError(
            f"row {row}, target 'y': the fit saw no class {labels[inverse[row]]!r}, only "
            f"{list(classes)!r:.200}"
        )
    return codes.clip(0)


def counted(weights: Any, rows: int) -> NDArray[np.bool_]:
    """Whether each row's weight is not zero. Weights of the wrong shape are refused elsewhere."""
    nonzero = None if weights is None else shards.whole(weights) != 0
    return nonzero if nonzero is not None and nonzero.shape == (rows,) else np.ones(rows, bool)
