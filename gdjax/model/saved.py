"""Fitted models as JSON files. docs/format.md describes each field."""

import base64
import hashlib
import io
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.core.losses import restored
from gdjax.data.block import Column
from gdjax.design.design import Design, Shift
from gdjax.design.terms import shared_terms
from gdjax.errors import DataError
from gdjax.io.file import PathName
from gdjax.linalg.double_double import DoubleDouble
from gdjax.model.covariance import Covariance
from gdjax.model.predictor import Predictor
from gdjax.model.result import Fit

FORMAT, VERSION = "gdjax model", 1

Numbers: TypeAlias = Any  # a number or nested lists of them, with "nan", "inf" and "-inf" as text
Packed: TypeAlias = str  # a .npy file in base 64


class _Column(TypedDict):
    name: str
    kind: Any
    levels: list[str]
    eps: float


class _Basis(TypedDict):
    degrees: list[int]
    crossed: bool
    intercept: bool
    input_centre: Numbers
    input_scale: Numbers
    target_centre: Numbers
    target_scale: Numbers
    weight_scale: Numbers
    beta: Packed
    beta_low: Packed
    cuts: int


class _Uncertainty(TypedDict):
    kind: str
    freedom: Numbers
    identified: list[bool]
    f_value: Numbers
    f_freedom: Numbers
    axes: Packed
    frame: Packed
    roots: Packed


class _Document(TypedDict):
    format: str
    version: int
    targets: list[str]
    names: list[str]
    theta: Numbers
    loss: str
    delta: float | None
    l2: float
    l1: float
    standardize: bool
    rows: int
    left_out: int
    rank: int
    cost: Numbers
    r2: Numbers
    log_likelihood: Numbers
    deviance: Numbers
    steps: int
    converged: bool
    device: str
    columns: list[_Column]
    basis: _Basis
    uncertainty: _Uncertainty | None
    costs: Packed
    path: Packed | None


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
        return _fit(document)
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


def _checksum(document: Any) -> str:
    """It ignores layout, key order and the spelling of numbers, which JSON tools may change."""
    canonical = json.dumps(json.loads(json.dumps(document), parse_int=float), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()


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


def _unpacked(text: Packed) -> Array:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def _document(fit: Fit) -> _Document:
    model, basis, known = fit.model, fit.model.design, fit.uncertainty
    return _Document(
        format=FORMAT,
        version=VERSION,
        targets=list(fit.targets),
        names=list(fit.names),
        theta=_numbers(fit.theta),
        loss=model.loss.name,
        delta=model.loss.delta,
        l2=fit.l2,
        l1=fit.l1,
        standardize=fit.standardize,
        rows=int(fit.rows),
        left_out=int(fit.left_out),
        rank=int(fit.rank),
        cost=_numbers(fit.cost),
        r2=_numbers(fit.r2),
        log_likelihood=_numbers(fit.log_likelihood),
        deviance=_numbers(fit.deviance),
        steps=fit.steps,
        converged=fit.converged,
        device=fit.device,
        columns=[
            _Column(name=column.name, kind=column.kind, levels=list(column.levels), eps=column.eps)
            for column in model.columns
        ],
        basis=_Basis(
            degrees=list(basis.terms.degrees),
            crossed=basis.terms.crossed,
            intercept=bool(basis.intercept),
            input_centre=_numbers(basis.inputs.centre),
            input_scale=_numbers(basis.inputs.scale),
            target_centre=_numbers(basis.targets.centre),
            target_scale=_numbers(basis.targets.scale),
            weight_scale=_numbers(basis.weight_scale),
            beta=_packed(model.beta.hi),
            beta_low=_packed(model.beta.lo),
            cuts=model.slices,
        ),
        uncertainty=None
        if known is None
        else _Uncertainty(
            kind=known.kind,
            freedom=_numbers(known.freedom),
            identified=known.identified.tolist(),
            f_value=_numbers(known.f_value),
            f_freedom=_numbers(known.f_freedom),
            axes=_packed(known.axes),
            frame=_packed(known.frame),
            roots=_packed(known.roots),
        ),
        costs=_packed(fit.costs),
        path=None if fit.path is None else _packed(fit.path),
    )


def _fit(saved: _Document) -> Fit:
    return Fit(
        theta=_floats(saved["theta"]),
        names=tuple(saved["names"]),
        targets=tuple(saved["targets"]),
        rows=saved["rows"],
        left_out=saved["left_out"],
        rank=saved["rank"],
        cost=float(saved["cost"]),
        costs=_unpacked(saved["costs"]),
        path=None if saved["path"] is None else _unpacked(saved["path"]),
        steps=saved["steps"],
        converged=saved["converged"],
        r2=_floats(saved["r2"]),
        log_likelihood=_floats(saved["log_likelihood"]),
        deviance=_floats(saved["deviance"]),
        l2=float(saved["l2"]),
        l1=float(saved["l1"]),
        standardize=saved["standardize"],
        device=saved["device"],
        model=_model(saved),
        uncertainty=None if saved["uncertainty"] is None else _uncertainty(saved["uncertainty"]),
    )


def _model(document: _Document) -> Predictor:
    saved = document["basis"]
    columns = tuple(
        Column(column["name"], column["kind"], tuple(column["levels"]), column["eps"])
        for column in document["columns"]
    )
    basis = Design(
        shared_terms(tuple(saved["degrees"]), saved["crossed"]),
        saved["intercept"],
        Shift.of(_floats(saved["input_centre"]), _floats(saved["input_scale"])),
        Shift.of(_floats(saved["target_centre"]), _floats(saved["target_scale"])),
        np.array(saved["weight_scale"], float),
    )
    beta = DoubleDouble(_unpacked(saved["beta"]), _unpacked(saved["beta_low"]))
    loss = restored(document["loss"], document["delta"])
    return Predictor(columns, basis, beta, saved["cuts"], loss)


def _uncertainty(saved: _Uncertainty) -> Covariance:
    return Covariance(
        kind=saved["kind"],
        axes=_unpacked(saved["axes"]),
        frame=_unpacked(saved["frame"]),
        roots=_unpacked(saved["roots"]),
        freedom=float(saved["freedom"]),
        identified=np.array(saved["identified"], bool),
        f_value=_floats(saved["f_value"]),
        f_freedom=float(saved["f_freedom"]),
    )
