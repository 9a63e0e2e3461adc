"""Reading the JSON and CSV files that users bring."""

import csv
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_SPACE = re.compile(r"\s*")
# Where a file that is one object keeps its records: the usual CHAIR scorer's output, that
# scorer's input, and COCO's own captions.
_WRAPPERS = ("sentences", "imgToEval", "annotations")

Id = int | str


class Record(dict[str, Any]):
    """A JSON object that knows where it came from, for error messages.

    Where a method takes several keys, it reads the first that has a value.
    """

    origin: str

    def __missing__(self, key: str) -> Any:
        raise ValueError(f'{self.origin} has no "{key}"')

    def has(self, *keys: str) -> bool:
        return any(self.get(key) is not None for key in keys)

    def first(self, *keys: str) -> str:
        present = [key for key in keys if key in self]
        if not present:
            raise ValueError(f"{self.origin} has no {' or '.join(map(json.dumps, keys))}")
        return next(filter(self.has, present), present[0])

    def text(self, *keys: str) -> str:
        key = self.first(*keys)
        if not isinstance(self[key], str):
            raise self.wrong(key, "text")
        return self[key]

    def id(self, *keys: str) -> Id:
        """An id, where "1290", 1290.0 and 1290 are the same."""
        key = self.first(*keys)
        value = self[key]
        if isinstance(value, str) and (value := value.strip()):
            return int(value) if value.isdecimal() else value
        if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
            return int(value)
        raise self.wrong(key, "an id")

    def wrong(self, key: str, expected: str) -> ValueError:
        got = reprlib.repr(self[key])
        return ValueError(f'{self.origin}: "{key}" must be {expected}; got {got}')


def as_record(value: Any, origin: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{origin} must be a JSON object; got {reprlib.repr(value)}")
    record = Record(value)
    record.origin = origin
    return record


def as_records(values: Iterable[Any], origin: str) -> Iterable[Record]:
    return (as_record(value, f"{origin} {n}") for n, value in enumerate(values, 1))


def read_values(path: Path, size: int | None = None) -> list[Any]:
    """The JSON values in a file or in its first `size` bytes, however they are laid out."""
    raw, values, decoder = path.read_bytes()[:size], [], json.JSONDecoder()
    try:
        text, end = raw.decode(json.detect_encoding(raw)), 0
        while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, start)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON or JSON Lines: {error}") from None
    return values


def read_object(path: Path) -> Record:
    values = read_values(path)
    if len(values) != 1:
        raise ValueError(f"{path} must hold one JSON object; it has {len(values)} values")
    return as_record(values[0], str(path))


def read_records(path: Path) -> list[Record]:
    """The objects in a file of JSON Lines, in a JSON array, or inside one of `_WRAPPERS`."""
    items = [item for value in read_values(path) for item in _unwrap(value)]
    if not items:
        raise ValueError(f"{path} is empty")
    return list(as_records(items, f"{path}, record"))


def csv_columns(header: str, wanted: Sequence[str], path: Path) -> tuple[str, list[str]]:
    """The delimiter that gives the wanted columns, and the names of all columns."""
    for delimiter in ",;\t":
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])
        if set(wanted) <= set(names := [name.strip().lower() for name in names]):
            return delimiter, names
    raise ValueError(f"the first line of {path} must name the columns {' and '.join(wanted)}")


def _unwrap(value: Any) -> Iterable[Any]:
    if isinstance(value, dict) and value.keys().isdisjoint(("image_id", "image", "question_id")):
        for inner in map(value.get, _WRAPPERS):
            if isinstance(inner, list | dict):
                return inner.values() if isinstance(inner, dict) else inner
    return value if isinstance(value, list) else [value]
