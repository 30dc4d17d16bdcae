"""A sheet of a workbook, read whole and then treated like the rows of a text file."""

from collections.abc import Collection, Sequence
from typing import Any

from gdjax.errors import DataError
from gdjax.io.cells import Spelling
from gdjax.io.file import File
from gdjax.io.layout import SAMPLE_ROWS, find_layout, find_spelling, refuse_totals
from gdjax.io.parts import Part, Stretches, listed, sliced
from gdjax.io.values import Text


def sheet_part(path: str, file: File) -> Part:
    stored = _sheet(path, file.sheet)[file.skip :]
    filled = [i for i, row in enumerate(stored) if any(cell != "" for cell in row)]
    filled = filled[: max(len(filled) - (file.footer or 0), 0)]
    stored = stored[filled[0] : filled[-1] + 1] if filled else []
    margin = next(
        (i for i, column in enumerate(zip(*stored, strict=True)) if set(column) != {""}), 0
    )

    # Only numbers that were typed as text can have a decimal comma.
    typed = [[cell for cell in row if isinstance(cell, str)] for row in stored[:SAMPLE_ROWS]]
    spelling = find_spelling(typed, "", file, path)
    rows = [[_written(cell, spelling) for cell in row[margin:]] for row in stored]
    if file.footer is None:
        refuse_totals(rows[1:], path)
    layout = find_layout(rows[:SAMPLE_ROWS], file, path)
    body = [row for row in rows[layout.start :] if any(row)]

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        return sliced([Text.of([row[i] for row in body], spelling) for i in positions], len(body))

    return Part(path, layout.names, read, numbered=layout.numbered)


def _written(cell: object, spelling: Spelling) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", spelling.decimal or ".")
    return str(cell).strip()


def _sheet(path: str, name: str | None) -> list[list[Any]]:
    """The cells of the named sheet, or else of the only one that is more than notes."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if name is not None and name not in book.sheet_names:
                raise DataError(f"{path} has no sheet {name!r}, only {listed(book.sheet_names)}")
            names = book.sheet_names if name is None else [name]
            found = [book.get_sheet_by_name(n, load_merged_cells=False) for n in names]
            sheets = {s.name: s.to_python(skip_empty_area=False) for s in found if s.height}
    except CalamineError as error:
        raise ValueError(error) from error
    tables = [n for n, rows in sheets.items() if len(rows[0]) > 1 or not _all_text(rows)]
    if len(tables := tables or list(sheets)) > 1:
        raise DataError(
            f"{path} has several sheets with data: set the option sheet to one of {listed(tables)}"
        )
    return sheets[tables[0]] if tables else []


def _all_text(rows: list[list[Any]]) -> bool:
    return all(isinstance(cell, str) for row in rows for cell in row)
