"""The two forms of the file that `tvai-mca caption` writes, which users may edit between runs."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from tvai_mca.eval.records import as_record, csv_columns

_BOM = "\ufeff"
_COLUMNS = ("image", "caption")
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"'*(\s*[-+=@].*|[\t\r].*|[\s$.(]*\d[-+\d\s.,:/%e)]*|true|false)", re.I | re.S
)


class Row(NamedTuple):
    """`text` is as it stands in the file. A header, a blank line and a torn row have no `image`."""

    text: str
    image: str | None = None
    torn: bool = False


class JsonLines:
    header = ""

    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> Iterator[Row]:
        with _open(self.path) as file:
            for number, line in enumerate(file, 1):
                origin, text = f"{self.path}, line {number}", line.removeprefix(_BOM)
                if not text.strip():
                    yield Row(line)
                    continue
                try:
                    value = json.loads(text)
                except (ValueError, RecursionError):
                    if _is_ended(line) or not '{"image": "'.startswith(text[:11]):
                        raise ValueError(f"{origin} is not a JSON object in UTF-8") from None
                    yield Row(line, torn=True)
                else:
                    record = as_record(value, origin)
                    record.first("caption")
                    yield Row(_checked(line, origin), record.text("image"))

    def format(self, rows: Iterable[tuple[str, str]]) -> str:
        records = (dict(zip(_COLUMNS, row, strict=True)) for row in rows)
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


class Csv:
    """New rows follow the file's own delimiter and order of columns, and leave other ones empty."""

    header = _BOM + '"image","caption"\r\n'  # without the mark, Excel does not read UTF-8

    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> Iterator[Row]:
        delimiter, names = self._columns()
        lines: list[str] = []  # those of the row that is being read

        def noting(file: TextIO) -> Iterator[str]:
            for line in file:
                lines.append(line)
                yield line

        with _open(self.path) as file:
            yield Row(file.readline())
            reader = csv.reader(noting(file), delimiter=delimiter, strict=True)
            try:
                for cells in reader:
                    text = "".join(lines)
                    lines.clear()
                    # We quote every cell, and spreadsheets that leave the last line open do not.
                    if text.startswith('"') and not _is_ended(text):
                        yield Row(text, torn=True)
                    else:
                        image = dict(zip(names, cells, strict=False)).get("image", "")
                        origin = f"{self.path}, line {reader.line_num + 1}"
                        yield Row(_checked(text, origin), _from_cell(image) or None)
            except csv.Error as error:
                if "end of data" not in str(error) or not lines[0].startswith('"'):
                    line = reader.line_num + 2 - len(lines)
                    raise ValueError(f"{self.path}, line {line} is not CSV: {error}") from None
                yield Row("".join(lines), torn=True)

    def format(self, rows: Iterable[tuple[str, str]]) -> str:
        (delimiter, names), text = self._columns(), io.StringIO()
        writer = csv.DictWriter(text, names, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows(dict(zip(_COLUMNS, map(_to_cell, row), strict=True)) for row in rows)
        return text.getvalue()

    def _columns(self) -> tuple[str, list[str]]:
        with _open(self.path) as file:
            header = _checked(file.readline(), str(self.path)).removeprefix(_BOM)
        return csv_columns(header, _COLUMNS, self.path)


def format_of(path: Path) -> JsonLines | Csv:
    formats: dict[str, type[JsonLines | Csv]] = {".jsonl": JsonLines, ".csv": Csv}
    if path.suffix.lower() not in formats:
        raise ValueError(f"--output {path} must end in {' or '.join(formats)}")
    return formats[path.suffix.lower()](path.resolve())


def _to_cell(text: str) -> str:
    return f"'{text}" if _NOT_TEXT.fullmatch(text) else text


def _from_cell(cell: str) -> str:
    """Some spreadsheets save our apostrophe, and some drop it."""
    return cell.removeprefix("'") if _NOT_TEXT.fullmatch(cell) else cell


def _open(path: Path) -> TextIO:
    """A torn row may end inside a character, so each row is checked by itself."""
    return path.open(encoding="utf-8", errors="surrogateescape", newline="")


def _checked(text: str, origin: str) -> str:
    if not is_unicode(text):
        raise ValueError(f"{origin} is not UTF-8; save the file in that encoding")
    return text


def is_unicode(text: str) -> bool:
    """False where Python has smuggled bytes of another encoding into it."""
    return not re.search("[\ud800-\udfff]", text)


def _is_ended(text: str) -> bool:
    return text.endswith(("\n", "\r"))
