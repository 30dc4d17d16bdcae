"""Fitted models as JSON files. docs/format.md describes each field."""

import base64
import hashlib
import io
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import Array
from gdjax.core.losses import restored
from gdjax.data.block import Column, Reading
from gdjax.design.design import Design, Shift
from gdjax.design.terms import shared_terms
from gdjax.errors import DataError
from gdjax.io.file import PathName
from gdjax.linalg.double_double import DoubleDouble
from gdjax.model.covariance import Covariance
from gdjax.model.predictor import Predictor
from gdjax.model.result import Fit

FORMAT, VERSION = "gdjax model", 2

Document: TypeAlias = dict[str, Any]
Numbers: TypeAlias = Any  # a number or nested lists of them, with "nan", "inf" and "-inf" as text
Packed: TypeAlias = str  # a .npy file in base 64


def save(fit: Fit, path: PathName) -> None:
    """Write a model whole, or leave the path as it was."""
    document = _document(fit)
    sealed = {**document, "sha256": _checksum(document)}
    with replacing(path) as draft:
        draft.write_text(json.dumps(sealed, indent=1, allow_nan=False) + "\n")


def load(path: PathName) -> Fit:
    """Read what `Fit.save` wrote. It predicts the same bits and prints the same summary.

    Raises:
        DataError: the file is damaged, is not a model, or comes from a newer gdjax.
    """
    with open(os.path.expanduser(path), "rb") as file:
        # A data file given by mistake may be larger than memory.
        text = file.read() if file.peek().lstrip().startswith(b"{") else b"{}"
    try:
        document = json.loads(text)
        if document.get("format") != FORMAT:
            raise DataError(f"{path} is not a gdjax model")
        if (version := document["version"]) > VERSION:
            raise DataError(
                f"{path} has format version {version}, which is newer than this gdjax can read "
                f"({VERSION}): upgrade gdjax"
            )
        if document.pop("sha256") != _checksum(document):
            raise ValueError("its contents changed after it was saved")
        return _fit(_from_version_1(document) if version == 1 else document)
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is damaged: {reason}") from None


@contextmanager
def replacing(path: PathName) -> Iterator[Path]:
    """Yield a new file, which takes the path's place only if the block ends without an error."""
    given = Path(os.path.expanduser(path))
    if given.exists() and not given.is_file():  # a pipe or a device must stay one
        yield given
        return
    target = Path(os.path.realpath(given))
    draft = target.with_name(f".gdjax-{os.urandom(6).hex()}{given.suffix}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(document: Document) -> str:
    """It ignores layout, key order and the spelling of numbers, which JSON tools may change."""
    canonical = json.dumps(json.loads(json.dumps(document), parse_int=float), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()


def _from_version_1(document: Document) -> Document:
    """Version 1 gave every category a reference level, and kept nothing of how a file was read."""
    columns = [column | {"reference": True} for column in document["columns"]]
    covariance = document["uncertainty"] and document["uncertainty"] | {"blind": None}
    added = {"reading": asdict(Reading()), "observations": document["rows"]}
    return document | added | {"columns": columns, "uncertainty": covariance}


def _numbers(values: Any) -> Numbers:
    if np.ndim(values):
        return [_numbers(value) for value in values]
    return float(values) if math.isfinite(values) else str(float(values))


def _floats(numbers: Numbers) -> Any:
    return np.array(numbers, float)[()]


def _packed(array: Array) -> Packed:
    """The .npy format keeps the memory order, on which the last bit of a product depends."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def _unpacked(text: Packed) -> Any:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


class _Codec(NamedTuple):
    """How one field becomes JSON, and how it comes back."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


_NUMBER, _NUMBERS = _Codec(_numbers, float), _Codec(_numbers, _floats)
_PACKED = _Codec(_packed, _unpacked)

# The fields that are saved under their own names. Any of them may be None.
_FIT = {
    **dict.fromkeys(["targets", "names"], _Codec(list, tuple)),
    **dict.fromkeys(["theta", "r2", "log_likelihood", "deviance"], _NUMBERS),
    **dict.fromkeys(["l2", "l1", "cost", "observations"], _NUMBER),
    **dict.fromkeys(["rows", "left_out", "rank", "steps"], _Codec(int, int)),
    **dict.fromkeys(["standardize", "converged"], _Codec(bool, bool)),
    "device": _Codec(str, str),
    **dict.fromkeys(["costs", "path"], _PACKED),
}
_RECORDED = {"record_every": _Codec(int, int), "path_costs": _PACKED}  # may be absent
_COVARIANCE = {
    "kind": _Codec(str, str),
    "identified": _Codec(np.ndarray.tolist, partial(np.array, dtype=bool)),
    "f_value": _NUMBERS,
    **dict.fromkeys(["freedom", "f_freedom"], _NUMBER),
    **dict.fromkeys(["axes", "frame", "roots", "blind"], _PACKED),
}
# The keys whose attributes have other names.
_ATTRIBUTES = {
    "frame": "whitener",
    "freedom": "degrees_of_freedom",
    "f_freedom": "f_degrees_of_freedom",
}


def _write(owner: object, codecs: dict[str, _Codec]) -> Document:
    values = {key: getattr(owner, _ATTRIBUTES.get(key, key)) for key in codecs}
    return {key: None if v is None else codecs[key].write(v) for key, v in values.items()}


def _read(saved: Document, codecs: dict[str, _Codec]) -> dict[str, Any]:
    values = {key: None if saved[key] is None else codecs[key].read(saved[key]) for key in codecs}
    return {_ATTRIBUTES.get(key, key): value for key, value in values.items()}


def _document(fit: Fit) -> Document:
    model, design = fit.model, fit.model.design
    return {
        "format": FORMAT,
        "version": VERSION,
        **_write(fit, _FIT | _RECORDED if fit.record_every else _FIT),
        "loss": model.loss.name,
        "delta": model.loss.delta,
        "columns": [asdict(column) for column in model.columns],
        "reading": asdict(model.reading),
        "basis": {
            "degrees": design.terms.degrees,
            "crossed": design.terms.crossed,
            "intercept": bool(design.intercept),
            "input_centre": _numbers(design.inputs.centre),
            "input_scale": _numbers(design.inputs.scale),
            "target_centre": _numbers(design.targets.centre),
            "target_scale": _numbers(design.targets.scale),
            "weight_scale": _numbers(design.weight_scale),
            "beta": _packed(model.beta.hi),
            "beta_low": _packed(model.beta.lo),
            "cuts": model.slices,
        },
        "uncertainty": None if fit.covariance is None else _write(fit.covariance, _COVARIANCE),
    }


def _fit(document: Document) -> Fit:
    basis, covariance = document["basis"], document["uncertainty"]
    design = Design(
        shared_terms(tuple(basis["degrees"]), basis["crossed"]),
        basis["intercept"],
        Shift.of(_floats(basis["input_centre"]), _floats(basis["input_scale"])),
        Shift.of(_floats(basis["target_centre"]), _floats(basis["target_scale"])),
        np.array(basis["weight_scale"], float),
    )
    model = Predictor(
        tuple(Column(**c | {"levels": tuple(c["levels"])}) for c in document["columns"]),
        design,
        DoubleDouble(_unpacked(basis["beta"]), _unpacked(basis["beta_low"])),
        basis["cuts"],
        restored(document["loss"], document["delta"]),
        Reading(**document["reading"]),
    )
    known = None if covariance is None else Covariance(**_read(covariance, _COVARIANCE))
    fields = _read(dict.fromkeys(_RECORDED) | document, _FIT | _RECORDED)
    return Fit(**fields, model=model, covariance=known)
