"""Checking output files before any work, and writing JSON."""

import json
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gdjax.errors import DataError


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for name in (name for name in outputs if name is not None):
        path = Path(os.path.expanduser(name))
        if other := taken.get(_identity(path)):
            raise DataError(f"the output {name} would overwrite {other}")
        taken[_identity(path)] = "another output"
        if path.is_dir() or name.endswith(os.sep):
            raise DataError(f"cannot write {name!r}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise DataError(f"cannot write {name}: it is read-only")
        if path.is_file() or not path.exists():
            try:
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
            except OSError as error:
                raise DataError(f"cannot write {name}: {error.strerror}") from None


def _identity(path: str | Path) -> object:
    """The same for every name of one file, links included."""
    path = Path(os.path.expanduser(path))
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)


def as_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""

    def plain(value: Any) -> Any:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(value), indent=indent, allow_nan=False)
