"""A run's folder: `run.json`, which says what was run, and JSON Lines written as they come."""

import importlib.metadata
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tvai_mca.eval.records import as_record, read_values

FORMAT = 1
_PACKAGES = ("tvai-mca", "torch", "triton", "transformers")


class Results:
    """Each arm's rows are in `<arm>.<process>.jsonl`, which `tvai-mca score` reads too."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key = folder, key

    def claim(self, run: Mapping[str, Any]) -> None:
        """Start `run`, or resume it. Call this from one process, while no other writes."""
        path, run = self.folder / "run.json", json.loads(json.dumps(run))
        if not path.exists():
            if any(self.folder.glob("*.jsonl")):
                raise ValueError(f"{self.folder} holds results without a run.json; use another")
            write_json(path, {"format": FORMAT, "versions": versions(), "run": run})
            return
        stored = as_record(read_values(path)[0], str(path))
        if stored["format"] != FORMAT:
            raise ValueError(f"{path} has format {stored['format']}; upgrade tvai_mca to read it")
        if changed := sorted(k for k in run | stored["run"] if run.get(k) != stored["run"].get(k)):
            raise ValueError(
                f"{self.folder} holds a run with other {', '.join(changed)}; use another"
            )
        for rows in self.folder.glob("*.jsonl"):
            _drop_torn_row(rows)

    def read(self, arm: str) -> dict[Any, dict[str, Any]]:
        paths = sorted(self.folder.glob(f"{arm}.*.jsonl"))
        rows = [row for path in paths if path.stat().st_size for row in read_values(path)]
        return {row[self.key]: row for row in rows}

    def append(self, arm: str, process: int, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self.folder / f"{arm}.{process}.jsonl").open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _drop_torn_row(path: Path) -> None:
    """A kill or a full disk may have cut the last row short."""
    head, newline, last = path.read_bytes().rpartition(b"\n")
    if last:
        with path.open("r+b") as file:
            file.truncate(len(head + newline))


def write_json(path: Path, value: Any) -> None:
    """Replace the file whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)


def versions() -> dict[str, str]:
    found = (importlib.metadata.distributions(name=name) for name in _PACKAGES)
    return {package.name: package.version for packages in found for package in packages}
