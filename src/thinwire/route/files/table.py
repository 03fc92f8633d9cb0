"""CSV: one link a row, under a header such as `from,to,bandwidth,latency`."""

import csv
import io
import re
from collections.abc import Iterator

from thinwire.errors import InputError
from thinwire.route.files.draft import LATENCY_NAMES, RATE_NAMES, Draft, at, is_bare

_COLUMNS = {
    **dict.fromkeys(("from", "source", "src"), "from"),
    **dict.fromkeys(("to", "target", "dst", "destination"), "to"),
    **dict.fromkeys(RATE_NAMES, "rate"),
    **dict.fromkeys(LATENCY_NAMES, "latency"),
    "loss": "loss",
}
_HEADING = re.compile(r"([a-z]+)[\s_(\[]*([^)\]]*)[)\]]?", re.IGNORECASE)
_SEPARATORS = ",;\t|"
_TITLE_CHARACTERS, _MOST_CELLS = 20_000, 3_000_000


def parse(text: str, draft: Draft) -> None:
    if sum(map(text.count, _SEPARATORS + "\r\n")) > _MOST_CELLS:
        raise InputError(f"there are more cells than the limit of {_MOST_CELLS}")
    rows, columns, width = _after_header(text)
    spellings: dict[str, str] = {}
    for line, cells in rows:
        if _header(cells) == columns:
            continue  # Two files were joined.
        with at(f"line {line}"):
            if any(cells[width:]):
                raise InputError("there are more cells than headings; is a comma in a number?")
            values = {}
            for key, (position, unit) in columns.items():
                cell = cells[position] if position < len(cells) else ""
                values[key] = f"{cell} {unit}" if unit and is_bare(cell) else cell
            ends = values["from"], values["to"]
            if not all(ends):
                raise InputError("a link needs both 'from' and 'to'; start a note with #")
            for name in ends:
                if (other := spellings.setdefault(name.casefold(), name)) != name:
                    raise InputError(f"{name!r} and {other!r} differ only in case: use one")
            draft.imply(*ends)
            draft.link(*ends, values)


def _after_header(
    text: str,
) -> tuple[Iterator[tuple[int, list[str]]], dict[str, tuple[int, str]], int]:
    """The rows below the header, its columns and its width. The header shows the separator."""
    for separator in _SEPARATORS:
        for line, cells in _rows(text[:_TITLE_CHARACTERS], separator):
            with at(f"line {line}"):
                if columns := _header(cells):
                    rows = (row for row in _rows(text, separator) if row[0] > line)
                    return rows, columns, max(i for i, cell in enumerate(cells) if cell) + 1
    raise InputError("there is no header row such as from,to,bandwidth,latency")


def _header(cells: list[str]) -> dict[str, tuple[int, str]]:
    """Each known column's position and unit, as in `bandwidth (Mbit/s)`. Empty if no header."""
    found = []
    for position, cell in enumerate(cells):
        match = _HEADING.fullmatch(cell) if len(cell) < 40 else None
        key = _COLUMNS.get(match[1].lower()) if match else None
        if match and key and not (match[2] and key in ("from", "to")):
            found.append((key, (position, match[2])))
    columns = dict(found)
    if not {"from", "to"} <= columns.keys():
        return {}
    if len(columns) < len(found):
        raise InputError("two columns of the header mean the same: remove one")
    return columns


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something and is not a note, with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in filter(None, reader):
            cells = [cell.strip() for cell in row]
            is_note = cells[0].startswith("# ") or (cells[0][:1] == "#" and not any(cells[1:]))
            if any(cells) and not is_note:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None
