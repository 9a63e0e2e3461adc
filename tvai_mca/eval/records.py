"""Reading the JSON files that users bring."""

import json
import re
from pathlib import Path
from typing import Any

_SPACE = re.compile(r"\s*")


class Record(dict[str, Any]):
    """A JSON object that knows where it came from, for error messages."""

    origin: str

    def __missing__(self, key: str) -> Any:
        raise ValueError(f'{self.origin} has no "{key}"')

    def text(self, *keys: str) -> str:
        """The value of the first of `keys` that is there."""
        key = next((key for key in keys if key in self), keys[0])
        if not isinstance(self[key], str):
            raise ValueError(f'{self.origin}: "{key}" must be text; got {self[key]!r}')
        return self[key]

    def id(self, key: str) -> int | str:
        """An id, where "1290", 1290.0 and 1290 are the same."""
        value = self[key]
        if isinstance(value, str) and value.strip():
            return int(value) if value.strip().isdecimal() else value
        if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
            return int(value)
        raise ValueError(f'{self.origin}: "{key}" must be an id; got {value!r}')


def as_record(value: Any, origin: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{origin} must be a JSON object; got {json.dumps(value)[:40]}")
    record = Record(value)
    record.origin = origin
    return record


def read_values(path: Path) -> list[Any]:
    """The JSON values in a file, however many there are and however they are laid out."""
    raw, values, decoder = path.read_bytes(), [], json.JSONDecoder()
    try:
        text, end = raw.decode(json.detect_encoding(raw)), 0
        while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, start)
            values.append(value)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON or JSON Lines: {error}") from None
    if not values:
        raise ValueError(f"{path} is empty")
    return values


def read_records(*paths: Path) -> list[Record]:
    """The objects in files of JSON Lines, or in JSON arrays."""
    records = []
    for path in paths:
        items = [x for v in read_values(path) for x in (v if isinstance(v, list) else [v])]
        if not items:
            raise ValueError(f"{path} has no records")
        records += [as_record(item, f"{path}, record {n}") for n, item in enumerate(items, 1)]
    return records
