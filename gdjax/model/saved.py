"""Fitted models as JSON files. docs/format.md describes each field."""

import base64
import gzip
import hashlib
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import Array
from gdjax.core.losses import described, restored
from gdjax.data.block import Column, Reading
from gdjax.data.compact import SciPyMatrix
from gdjax.design.design import Design, Shift
from gdjax.design.terms import shared_terms
from gdjax.errors import DataError
from gdjax.io.file import PathName
from gdjax.io.formula.formula import check_saved
from gdjax.linalg.double_double import DoubleDouble
from gdjax.model.inference.arrow import ArrowCovariance, Form
from gdjax.model.inference.covariance import Covariance, Marginals
from gdjax.model.inference.whitened import WhitenedCovariance
from gdjax.model.predictor import Predictor
from gdjax.model.result import Fit

FORMAT, VERSION = "gdjax model", 2
MOST_LISTED = 10_000  # numbers or names; more numbers are packed, and more names left out
MOST_SPARSE_COVARIED = 256  # terms of a sparse X whose covariances are saved

Document: TypeAlias = dict[str, Any]
Numbers: TypeAlias = Any  # a number or nested lists of them, with "nan", "inf" and "-inf" as text
Packed: TypeAlias = str  # a .npy file in base 64, after gzip if it is long and mostly one value


def save(fit: Fit, path: PathName) -> None:
    """Write a model whole, or leave the path as it was."""
    check_saved(fit.model.reading)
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
    except (KeyError, TypeError, ValueError, RecursionError, OSError, EOFError) as error:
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
    if covariance := document["uncertainty"]:
        clusters = [covariance["f_freedom"] + 1] if covariance["kind"] == "clustered" else []
        absent = dict.fromkeys(["blind", "overlap", "conservative", "lags"])
        covariance = covariance | absent | {"form": "whitened", "clusters": clusters}
    basis = document["basis"] | {"dense_columns": None}
    added = {"reading": asdict(Reading()), "observations": document["rows"]}
    unknown = np.full(np.shape(document["r2"]), "nan").tolist()
    added |= {"durbin_watson": unknown, "durbin_watson_rows": 0}
    return document | added | {"columns": columns, "basis": basis, "uncertainty": covariance}


def _numbers(values: Any) -> Numbers:
    if np.size(values) > MOST_LISTED:
        return _packed(values)
    if np.isfinite(values).all():
        return np.asarray(values, float).tolist()
    return [_numbers(value) for value in values] if np.ndim(values) else str(float(values))


def _floats(numbers: Numbers) -> Any:
    if isinstance(numbers, str) and numbers not in ("nan", "inf", "-inf"):
        return _unpacked(numbers)
    return np.array(numbers, float)[()]


def _packed(array: Array) -> Packed:
    """The .npy format keeps the memory order, on which the last bit of a product depends."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    raw = file.getvalue()
    if np.count_nonzero(array == array.ravel()[:1]) > max(MOST_LISTED, array.size / 2):
        raw = gzip.compress(raw, mtime=0)
    return base64.b64encode(raw).decode()


def _unpacked(text: Packed) -> Any:
    raw = base64.b64decode(text)
    raw = raw if raw.startswith(np.lib.format.MAGIC_PREFIX) else gzip.decompress(raw)
    return np.load(io.BytesIO(raw), allow_pickle=False)


def _write_sparse(matrix: SciPyMatrix) -> Document:
    rows = matrix.tocsr()
    parts = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    return {key: _packed(part) for key, part in parts.items()} | {"shape": rows.shape}


def _read_sparse(saved: Document) -> SciPyMatrix:
    from scipy.sparse import csr_array

    parts = tuple(_unpacked(saved[key]) for key in ("data", "indices", "indptr"))
    matrix = csr_array(parts, tuple(saved["shape"]))
    matrix.check_format()  # its indices are about to be trusted
    return matrix


def _write_form(form: Form) -> Document:
    partner = form.partner if isinstance(form.partner, float) else _packed(form.partner)
    square = None if form.square is None else _write_sparse(form.square)
    return _write_sparse(form.sparse) | {"partner": partner, "square": square}


def _read_form(saved: Document) -> Form:
    partner, square = saved["partner"], saved["square"]
    partner = _unpacked(partner) if isinstance(partner, str) else float(partner)
    return Form(_read_sparse(saved), partner, square and _read_sparse(square))


class _Codec(NamedTuple):
    """How one field becomes JSON, and how it comes back."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


_NUMBER, _NUMBERS = _Codec(_numbers, float), _Codec(_numbers, _floats)
_PACKED = _Codec(_packed, _unpacked)
_FLAGS = _Codec(np.ndarray.tolist, partial(np.array, dtype=bool))
_EACH_FORM = _Codec(lambda v: list(map(_write_form, v)), lambda v: tuple(map(_read_form, v)))

# The fields that are saved under their own names. Any of them may be None.
_FIT = {
    "targets": _Codec(list, tuple),
    **dict.fromkeys(["theta", "r2", "log_likelihood", "deviance", "durbin_watson"], _NUMBERS),
    **dict.fromkeys(["l2", "l1", "cost", "observations"], _NUMBER),
    **dict.fromkeys(["rows", "left_out", "rank", "steps", "durbin_watson_rows"], _Codec(int, int)),
    **dict.fromkeys(["standardize", "converged"], _Codec(bool, bool)),
    "device": _Codec(str, str),
    **dict.fromkeys(["costs", "path"], _PACKED),
}
_RECORDED = {"record_every": _Codec(int, int), "path_costs": _PACKED}  # may be absent
_CLASSIFIER = {"mcfadden_r2": _NUMBER}  # likewise
_DISPERSED = {"estimated_dispersion": _NUMBER}  # likewise
_COVARIANCE = {
    "kind": _Codec(str, str),
    **dict.fromkeys(["identified", "conservative"], _FLAGS),
    "clusters": _Codec(list, lambda counts: tuple(map(int, counts))),
    "lags": _Codec(int, int),
    "f_value": _NUMBERS,
    **dict.fromkeys(["freedom", "f_freedom"], _NUMBER),
}
# Each form of covariance, with its further fields.
_FORMS: dict[str, tuple[type[Covariance], dict[str, _Codec]]] = {
    "whitened": (
        WhitenedCovariance,
        dict.fromkeys(["axes", "frame", "roots", "blind", "overlap"], _PACKED),
    ),
    "marginals": (Marginals, {"errors": _PACKED}),
    "arrow": (
        ArrowCovariance,
        {
            **dict.fromkeys(["inverse", "axes", "scales"], _PACKED),
            **dict.fromkeys(["robust", "overlap"], _EACH_FORM),
            "lost": _Codec(_write_form, _read_form),
        },
    ),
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
    degrees = np.array(design.terms.degrees, np.uint8)
    return {
        "format": FORMAT,
        "version": VERSION,
        **_write(fit, _FIT | _RECORDED if fit.record_every else _FIT),
        **_write(fit, _CLASSIFIER if fit.classes else {}),
        "names": fit.names if len(fit.theta) <= MOST_LISTED + 1 else None,
        **(_write(fit, _DISPERSED) if model.loss.dispersion else {}),
        **described(model.loss),
        "columns": [asdict(column) for column in model.columns],
        "reading": asdict(model.reading),
        "basis": {
            "degrees": _numbers(degrees) if len(degrees) > MOST_LISTED else degrees.tolist(),
            "crossed": design.terms.crossed,
            "intercept": bool(design.intercept),
            "input_centre": _numbers(design.inputs.centre),
            "input_scale": _numbers(design.inputs.scale),
            "target_centre": _numbers(design.targets.centre),
            "target_scale": _numbers(design.targets.scale),
            "weight_scale": _numbers(design.weight_scale),
            "dense_columns": design.dense_columns,
            "beta": _packed(model.beta.hi),
            "beta_low": _packed(model.beta.lo),
            "cuts": model.slices,
        },
        "uncertainty": fit.covariance and _write_covariance(fit.covariance, model),
    }


def _write_covariance(known: Covariance, model: Predictor) -> Document:
    sparse = not any(column.levels for column in model.columns)
    if isinstance(known, ArrowCovariance) and sparse and len(known.axes) > MOST_SPARSE_COVARIED:
        shared = {field.name: getattr(known, field.name) for field in fields(Covariance)}
        known = Marginals(**shared, errors=known.stderr())
    form, own = next((name, own) for name, (kind, own) in _FORMS.items() if type(known) is kind)
    return {"form": form, **_write(known, _COVARIANCE | own)}


def _read_covariance(saved: Document, design: Design) -> Covariance:
    kind, own = _FORMS[saved["form"]]
    values = _read(saved, _COVARIANCE | own)
    if kind is ArrowCovariance:
        values["design"] = design
    return kind(**values)


def _column(saved: Document) -> Column:
    typed: Document = {"levels": tuple(saved["levels"]), "count": int(saved.get("count", 1))}
    return Column(**saved | typed)


def _fit(document: Document) -> Fit:
    basis, covariance = document["basis"], document["uncertainty"]
    design = Design(
        shared_terms(tuple(_floats(basis["degrees"]).astype(int).tolist()), basis["crossed"]),
        basis["intercept"],
        Shift.of(_floats(basis["input_centre"]), _floats(basis["input_scale"])),
        Shift.of(_floats(basis["target_centre"]), _floats(basis["target_scale"])),
        np.array(basis["weight_scale"], float),
        None if basis["dense_columns"] is None else tuple(map(int, basis["dense_columns"])),
    )
    model = Predictor(
        tuple(map(_column, document["columns"])),
        design,
        DoubleDouble(_unpacked(basis["beta"]), _unpacked(basis["beta_low"])),
        basis["cuts"],
        restored(document["loss"], document["delta"], document.get("own")),
        Reading(**document["reading"]),
    )
    check_saved(model.reading)
    known = covariance and _read_covariance(covariance, design)
    values = _read(dict.fromkeys(_RECORDED) | document, _FIT | _RECORDED)
    values |= _read({"mcfadden_r2": "nan"} | document, _CLASSIFIER)
    values |= _read(document, _DISPERSED) if model.loss.dispersion else {}
    return Fit(**values, model=model, covariance=known)
