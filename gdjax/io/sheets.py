"""A sheet of a workbook, read whole and then treated like the rows of a text file."""

from collections.abc import Sequence

from gdjax.errors import DataError
from gdjax.io.file import File
from gdjax.io.layout import HEAD_ROWS, find_layout, refuse_totals
from gdjax.io.parts import Part, RawBatches, Request, listed, sliced
from gdjax.io.values import Text, as_cell, spelt


def sheet_part(path: str, file: File) -> Part:
    rows = [list(map(as_cell, row)) for row in _sheet(path, file.sheet)[file.skip :]]
    filled = [i for i, row in enumerate(rows) if set(row) != {""}]
    filled = filled[: max(len(filled) - (file.footer or 0), 0)]
    rows = rows[filled[0] : filled[-1] + 1] if filled else []
    margin = next((i for i, column in enumerate(zip(*rows, strict=True)) if set(column) != {""}), 0)
    rows = [row[margin:] for row in rows]

    if file.footer is None:
        refuse_totals([list(map(spelt, row)) for row in rows[1:][-HEAD_ROWS:]], path)
    layout = find_layout([list(map(spelt, row)) for row in rows[:HEAD_ROWS]], file, path)
    body = [row for row in rows[layout.start :] if set(row) != {""}]

    def read(request: Request) -> RawBatches:
        return sliced([Text.of(row[i] for row in body) for i in request.positions], len(body))

    return Part(path, layout.names, read, numbered=layout.numbered)


def _sheet(path: str, name: str | None) -> Sequence[Sequence[object]]:
    """The cells of the named sheet, or else of the only visible one that is more than notes."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(path) as book:
            if name is not None and name not in book.sheet_names:
                raise DataError(f"{path} has no sheet {name!r}, only {listed(book.sheet_names)}")
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            names = visible if name is None else [name]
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


def _all_text(rows: Sequence[Sequence[object]]) -> bool:
    return all(isinstance(cell, str) for row in rows for cell in row)
