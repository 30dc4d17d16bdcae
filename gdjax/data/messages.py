"""Values as bytes for other hosts, in a form whose reading runs no code.

A message is one line of JSON, followed by the bytes of its arrays. In the JSON, None, booleans,
numbers and strings stand for themselves, and anything else is a list: its kind, then its parts.
"""

import io
import json
import math
import sys
from dataclasses import fields, is_dataclass
from typing import Any

import jax
import numpy as np

from gdjax.errors import DataError

Plain = str | int | float | None
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}


def encode(value: Any) -> bytes:
    """Plain values and arrays, nested in containers and in gdjax's NamedTuples and dataclasses."""
    arrays: list[bytes] = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.generic):
            return ["scalar", describe(np.asarray(value))]
        if isinstance(value, np.ndarray | jax.Array):
            value = np.asarray(value)
            if value.dtype.hasobject:
                return ["objects", describe(value.shape), *map(describe, value.flat)]
            arrays.append(value.tobytes())
            # Only its name tells a type such as bfloat16 from raw bytes.
            dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str
            return ["array", dtype, *value.shape]
        if isinstance(value, Plain):
            return value
        kind = type(value)
        if kind in CONTAINERS.values():
            return [kind.__name__, *map(describe, value.items() if kind is dict else value)]
        name = f"{kind.__module__}.{kind.__qualname__}"
        return [name, *(describe(getattr(value, field)) for field in _record(name)[1])]

    return b"".join([json.dumps(describe(value), separators=(",", ":")).encode(), b"\n", *arrays])


def decode(message: bytes) -> Any:
    """The value that `encode` was given, with NumPy arrays. Padding at the end is ignored."""
    stream = io.BytesIO(message)

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        name, *parts = node[0], *map(build, node[1:])
        if name == "scalar":
            return parts[0][()]
        if name == "objects":
            return np.fromiter(parts[1:], object).reshape(parts[0])
        if name == "array":
            dtype, shape = np.dtype(parts[0]), parts[1:]
            data = stream.read(math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(shape).copy()  # refuses a dtype of objects
        if name in CONTAINERS:
            return CONTAINERS[name](parts)
        kind, names = _record(name)
        values = dict(zip(names, parts, strict=True))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, parts)
        record = object.__new__(kind)  # no constructor runs on what another host sent
        for field, part in values.items():
            object.__setattr__(record, field, part)
        return record

    try:
        return build(json.loads(stream.readline()))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataError(f"a message from another host cannot be read: {error}") from None


def _record(name: str) -> tuple[Any, list[str]]:
    """One of gdjax's own NamedTuples or dataclasses, and its fields. Nothing is imported."""
    home, _, title = name.rpartition(".")
    module = sys.modules.get(home) if home.startswith("gdjax.") else None
    kind = vars(module).get(title) if module else None
    if isinstance(kind, type) and kind.__module__ == home:
        if is_dataclass(kind):
            return kind, [field.name for field in fields(kind)]
        if hasattr(kind, "_fields"):
            return kind, list(kind._fields)
    raise TypeError(f"hosts exchange only arrays and plain data, not {name}")
