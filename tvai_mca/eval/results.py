"""A run's folder: `run.json`, which says what was run, and JSON Lines written as they come."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tvai_mca.eval.records import Id, Record, as_record, as_records, read_object, read_values
from tvai_mca.eval.resuming import arms_of, continued
from tvai_mca.files import versions, write_json

FORMAT = 1
_ROWS = re.compile(r".+\.([0-9]{1,3})\.jsonl")


class Results:
    """Each arm's rows are in `<arm>.<process>.jsonl`, which `tvai-mca score` reads too.

    `run.json` names the arms, counts the processes and lists the reports that were saved. No other
    file is read or changed.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key, self._path = folder, key, folder / "run.json"

    def claim(
        self, run: Mapping[str, Any], pictures: Mapping[Id, str] | None = None, processes: int = 1
    ) -> None:
        """Start `run`, or resume it. Call this from one process, while no other writes.

        Args:
            pictures: a hash of each row's picture, by the row's id.
        """
        run = as_record(json.loads(json.dumps(run)), "the run")
        stored, began = self._stored(), stored_run(self.folder)
        if began is not None:
            run = continued(began, run, self.folder)
        processes = max(processes, stored["processes"])
        arms = arms_of(began)
        own = {path for arm in arms for path in self._files(arm, stored["processes"])}
        for arm in arms_of(run):
            if foreign := set(self._files(arm, processes)) - own:
                raise ValueError(
                    f"{min(foreign)} is not from this run; move it, or use another folder"
                )
        for path in own:
            mend(path)
        hashes = as_record(stored.get("pictures", {}), f'{self._path}: "pictures"')
        now = {str(key): digest for key, digest in (pictures or {}).items()}
        for key in map(str, itertools.chain.from_iterable(map(self.read, arms))):
            if key in now and hashes.get(key, now[key]) != now[key]:
                raise ValueError(
                    f"{self.folder} holds a run with other pictures, as for {self.key} {key}; "
                    "use another"
                )
        write_json(
            self._path, stored | {"processes": processes, "run": run, "pictures": hashes | now}
        )

    def read(self, arm: str) -> dict[Id, Record]:
        rows: dict[Id, Record] = {}
        for path in self._files(arm, self._stored()["processes"]):
            for row in as_records(read_values(path, _whole_size(path)), f"{path}, record"):
                if (first := rows.setdefault(row.id(self.key), row)) != row:
                    raise ValueError(f"{first.origin} and {row.origin} have the same {self.key}")
        return rows

    def append(self, arm: str, process: int, rows: Iterable[Mapping[str, Any]]) -> None:
        with self._file(arm, process).open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    def reserve(self, name: str) -> bool:
        """Whether a report may be written under this name, which it may if no other file has it."""
        stored = self._stored()
        if name not in (ours := stored.get("reports", [])):
            if (self.folder / name).exists():
                return False
            write_json(self._path, stored | {"reports": [*ours, name]})
        return True

    def truth(self) -> dict[str, list[str]]:
        """Each image's classes, by its id as text, as they were when it was last scored."""
        return as_record(self._stored().get("truth", {}), f'{self._path}: "truth"')

    def keep_truth(self, truth: Mapping[Id, Iterable[str]]) -> None:
        new = {str(image): sorted(names) for image, names in truth.items()}
        write_json(self._path, self._stored() | {"truth": self.truth() | new})

    def _file(self, arm: str, process: int) -> Path:
        return self.folder / f"{arm}.{process}.jsonl"

    def _files(self, arm: str, processes: int) -> list[Path]:
        return [path for n in range(processes) if (path := self._file(arm, n)).exists()]

    def _stored(self) -> dict[str, Any]:
        """What `run.json` holds, or would hold before any process has run."""
        if not self._path.exists():
            return {"format": FORMAT, "versions": versions(), "processes": 0}
        stored = _open(self._path)
        if "processes" not in stored:  # release 0.1.0 did not count them
            names = (_ROWS.fullmatch(path.name) for path in self.folder.iterdir())
            numbers = [int(name[1]) for name in names if name]
            stored["processes"] = max(numbers, default=-1) + 1
        if not isinstance(stored["processes"], int):
            raise stored.wrong("processes", "a count")
        return stored


def stored_run(folder: Path) -> Record | None:
    """All that the rows in a folder depend on, if a run has begun there."""
    path = folder / "run.json"
    return as_record(_open(path)["run"], f'{path}: "run"') if path.exists() else None


def _open(path: Path) -> Record:
    stored = read_object(path)
    if stored["format"] != FORMAT:
        raise ValueError(f"{path} has format {stored['format']}; upgrade tvai_mca to read it")
    return stored


def mend(path: Path) -> None:
    """Make a file of JSON Lines ready for more rows."""
    with path.open("r+b") as file:
        file.seek(max(0, file.truncate(_whole_size(path)) - 1))
        if file.read(1) not in b"\r\n":
            file.write(b"\n")


def _whole_size(path: Path) -> int:
    """The file's size without a last row that a kill or a full disk has cut short."""
    raw = path.read_bytes()
    start = max(raw.rfind(b"\n"), raw.rfind(b"\r")) + 1
    try:
        json.loads(raw[start:])
    except (ValueError, RecursionError):
        return start
    return len(raw)
