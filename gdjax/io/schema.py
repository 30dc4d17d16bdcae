"""Find what each column holds and the levels of each category, alike on every host."""

import re
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gdjax.data.block import Column
from gdjax.data.hosts import Gather
from gdjax.data.threads import prefetch
from gdjax.errors import DataError
from gdjax.io import cells
from gdjax.io.encode import Encoding
from gdjax.io.parts import Piece, listed
from gdjax.io.scan import Table
from gdjax.io.values import Values, as_labels, as_numbers, is_level, kind_of

MOST_LEVELS = 1_000
MOST_NAMED_LEVELS = 10_000  # for a column named in `categorical`
_LEAVE_OUT = "leave it out by listing the other columns in features"


def find_columns(
    table: Table,
    names: Sequence[str],
    categorical: Collection[str],
    unlisted: Collection[str],
    gather: Gather,
) -> tuple[Column, ...]:
    """The columns, without levels. The `unlisted` ones are features only by default."""
    hosts = gather(
        _find_kinds(table, [name for name in names if name not in categorical], unlisted)
    )
    return tuple(
        Column(name, "category") if name in categorical else _agree(name, hosts, table.label)
        for name in names
    )


def _find_kinds(table: Table, names: Sequence[str], unlisted: Collection[str]) -> dict[str, Any]:
    """Each column's kind and spacing, from the first piece in which it has a value.

    A column with no values has the kind None. A table with no rows has no entries.
    """
    found: dict[str, Any] = {}
    with closing(table.pieces(names)) as pieces:
        for piece in pieces:
            for name in names:
                if name not in found or found[name][0] is None:
                    found[name] = (piece.get(name, kind_of), piece.get(name, _spacing))
                    if name in unlisted and found[name][0] == "number":
                        _refuse_row_numbers(piece, name)
            if all(kind for kind, _ in found.values()):
                break
    return found


def _spacing(values: Values) -> float:
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.itemsize < 8:
        return float(np.finfo(values.dtype).eps)
    return 2.0**-52


def _refuse_row_numbers(piece: Piece, name: str) -> None:
    if re.fullmatch(r"(?i:(.*[_ .])?id)|.*[a-z]I[dD]", name) and piece.rows > 2:
        values = piece.get(name, as_numbers)
        if (values == np.round(values)).all() and len(np.unique(values)) == piece.rows:
            raise DataError(
                f"{piece.label}: column {name!r} looks like an identifier, with a whole number of "
                f"its own in each row: {_LEAVE_OUT}, or list it there to use it"
            )


def _agree(name: str, hosts: Sequence[dict[str, Any]], label: str) -> Column:
    seen = [host[name] for host in hosts if name in host]
    if not seen:
        raise DataError(f"{label} has no rows")
    kinds = sorted({kind for kind, _ in seen if kind})
    if not kinds:
        raise DataError(f"{label}: column {name!r} has no values, so no row is complete")
    if kinds == ["boolean", "number"]:  # booleans with gaps are read as numbers
        kinds = ["number"]
    if len(kinds) > 1:
        raise DataError(f"the hosts differ on what column {name!r} holds: {listed(kinds)}")
    return Column(name, kinds[0], eps=max(eps for _, eps in seen))


def with_levels(
    table: Table, encoding: Encoding, categorical: Collection[str], gather: Gather
) -> Encoding:
    """Fill in the levels of the categories and groups, from one pass over the complete rows."""
    if not encoding.labelled:
        return encoding
    hosts = gather(_find_levels(table, encoding, categorical))
    rows = sum(count for count, _ in hosts)
    if not rows:
        raise DataError(f"{table.label} has no rows with a value in every used column")

    def filled(column: Column) -> Column:
        levels = sorted({level for _, found in hosts for level in found[column.name]})
        if all(map(cells.NUMBER.fullmatch, levels)):
            levels.sort(key=lambda level: int(level) if level.isdigit() else float(level))
        return replace(column, levels=tuple(levels))

    columns = tuple(filled(c) if c.kind == "category" else c for c in encoding.columns)
    for column in columns:
        _check_levels(column.name, len(column.levels), rows, categorical, table.label)
    return replace(encoding, columns=columns, groups=encoding.groups and filled(encoding.groups))


def _check_levels(
    name: str, levels: int, rows: int, categorical: Collection[str], label: str, final: bool = True
) -> None:
    problem = f"{label}: column {name!r} has {levels:,} different values in {rows:,} rows"
    if name in categorical:
        if levels > MOST_NAMED_LEVELS:
            raise DataError(f"{problem}, and a category can have {MOST_NAMED_LEVELS:,}")
    elif levels > MOST_LEVELS or (final and (levels == rows > 2 or levels > max(20, rows / 2))):
        raise DataError(
            f"{problem}, so it looks like an identifier: {_LEAVE_OUT}, "
            "or name it in categorical if these are categories"
        )


def _find_levels(
    table: Table, encoding: Encoding, categorical: Collection[str]
) -> tuple[int, dict[str, list[str]]]:
    """The number of complete rows, and the levels that occur in them."""
    features = {column.name for column in encoding.columns if column.kind == "category"}
    # Each label, with its spelling if the whole column turns out to be numbers.
    levels: dict[str, dict[str, str]] = {column.name: {} for column in encoding.labelled}

    def in_piece(piece: Piece) -> tuple[int, dict[str, dict[str, str]]]:
        complete = ~encoding.numbers(piece)[1]
        texts = {name: piece.get(name, as_labels) for name in levels}
        for text in texts.values():
            complete &= np.array([is_level(label, text) for label in text.distinct])[text.codes]
        found = {}
        for name, text in texts.items():
            used = np.flatnonzero(np.bincount(text.codes[complete]))
            labels = [text.distinct[code] for code in used]
            found[name] = {
                label: cells.shortest(label, text.spelling) if text.origin == "file" else label
                for label in labels
            }
            # Numbers may start only after the piece that gave the column its kind.
            guessed = name in features and name not in categorical
            if guessed and len(labels) > 20 and kind_of(text) == "number":
                raise DataError(
                    f"{piece.label}: column {name!r} has words at first, but numbers by row "
                    f"{piece.start + piece.rows - 1}: correct the words, or name it in categorical"
                )
        return int(complete.sum()), found

    rows = 0
    with closing(prefetch(in_piece, encoding.pieces(table))) as pieces:
        for count, found in pieces:
            rows += count
            for name, labels in found.items():
                levels[name].update(labels)
                if name in features:
                    _check_levels(name, len(levels[name]), rows, categorical, table.label, False)
    return rows, {
        name: list(labels.values() if all(map(cells.is_value, labels)) else labels)
        for name, labels in levels.items()
    }
