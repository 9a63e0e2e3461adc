"""The file that `tvai-mca caption` writes, and the folder beside it that lets a run go on."""

import json
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from tvai_mca.eval.caption_formats import format_of
from tvai_mca.eval.records import Record, as_record
from tvai_mca.eval.results import FORMAT, mend, stored_run
from tvai_mca.eval.resuming import continued
from tvai_mca.eval.runner import digest
from tvai_mca.files import replacing, versions, write_json


class Stamp(NamedTuple):
    """What a picture's file was when it was read."""

    size: int
    modified: int
    digest: str

    @classmethod
    def of(cls, path: Path, earlier: "Stamp | None" = None) -> "Stamp":
        """The file is not read if its size and time are still the `earlier` ones."""
        status = path.stat()
        now = status.st_size, status.st_mtime_ns
        return earlier if earlier and earlier[:2] == now else cls(*now, digest(path))


class Plan(NamedTuple):
    """The pictures that need a caption. `changed` are among them, and had one of an older file."""

    missing: list[Path]
    changed: list[Path]
    torn: bool  # whether the last row was cut short


class CaptionOutput:
    """The file alone says which pictures are done. The folder `<file>.run` holds

    run.json: all that the captions depend on.
    pictures.jsonl: the stamp of each picture that was captioned; a later one overrides.
    removed.txt: every row that a run has taken out of the file.
    """

    def __init__(self, path: Path) -> None:
        self._format = format_of(path)
        self.path = self._format.path
        self.folder = self.path.with_name(f"{self.path.name}.run")
        self._stamps = self.folder / "pictures.jsonl"
        self.removed = self.folder / "removed.txt"
        self.began()

    def began(self) -> Record | None:
        """What the file's rows depend on, if there is a file."""
        if not (self.path.exists() and self.path.stat().st_size):
            return None
        if (run := stored_run(self.folder)) is None:
            raise ValueError(
                f"{self.path} exists, and has no {self.folder.name} beside it to show that this "
                "command wrote it; name another --output"
            )
        return run

    def claim(self, run: Mapping[str, Any], pictures: Sequence[Path]) -> Plan:
        """Start `run`, or resume it. Call this from one process, while no other writes."""
        began, done, torn = self.began(), set[str](), False
        for row in self._format.rows() if began else ():
            torn |= row.torn
            if row.image is not None:
                done.add(self._located(row.image))
        if began and done:
            continued(began, as_record(json.loads(json.dumps(run)), "the run"), self.path)
        else:
            stored = {"format": FORMAT, "versions": versions(), "run": run}
            write_json(self.folder / "run.json", stored)
            self._stamps.unlink(missing_ok=True)
        if began is None:
            with replacing(self.path) as file:
                file.write(self._format.header.encode())
        changed = self._changed(path for path in pictures if str(path) in done)
        stale = set(map(str, changed))
        if torn or stale:
            self._remove(stale)
        self._end_last_line()
        done -= stale
        return Plan([path for path in pictures if str(path) not in done], changed, torn)

    def append(self, captions: Sequence[tuple[Path, Stamp, str]]) -> None:
        """Any process may call this."""
        rows = self._format.format((self.name_of(path), text) for path, _, text in captions)
        with filelock.FileLock(self.folder / "append.lock"):
            self._note((path, stamp) for path, stamp, _ in captions)
            with self.path.open("ab") as file:
                file.write(rows.encode())

    def name_of(self, path: Path) -> str:
        """Relative to the file if the picture is at or below its folder, and else absolute."""
        inside = path.is_relative_to(self.path.parent)
        return (path.relative_to(self.path.parent) if inside else path).as_posix()

    def _located(self, name: str) -> str:
        """A copy between macOS and another system may have changed how accents are spelled."""
        names = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        paths = [os.path.normpath(os.path.join(self.path.parent, own)) for own in names]
        return paths[0] if name.isascii() else next(filter(os.path.exists, paths), paths[0])

    def _end_last_line(self) -> None:
        """An editor may have left it open."""
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in b"\r\n":
                file.write(b"\n")

    def _note(self, stamps: Iterable[tuple[Path, Stamp]]) -> None:
        with self._stamps.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps([self.name_of(p), *own]) + "\n" for p, own in stamps))

    def _changed(self, pictures: Iterable[Path]) -> list[Path]:
        """A row that the user wrote has no stamp, and is trusted."""
        stamps, changed, touched = self._read_stamps(), [], []
        for path in pictures:
            if (old := stamps.get(str(path))) is not None and os.access(path, os.R_OK):
                if (new := Stamp.of(path, old)).digest != old.digest:
                    changed.append(path)
                elif new != old:
                    touched.append((path, new))
        self._note(touched)
        return changed

    def _read_stamps(self) -> dict[str, Stamp]:
        self._stamps.touch()
        mend(self._stamps)
        try:
            with self._stamps.open(encoding="utf-8") as file:
                return {self._located(name): Stamp(*own) for name, *own in map(json.loads, file)}
        except (ValueError, TypeError):
            raise ValueError(f"{self._stamps} is damaged; delete it to trust every row") from None

    def _remove(self, stale: set[str]) -> None:
        """Move a torn row and those of these pictures to `removed.txt`. All other bytes stay."""
        with replacing(self.path) as kept, self.removed.open("ab") as removed:
            for row in self._format.rows():
                data = row.text.encode(errors="surrogateescape")
                if row.torn or (row.image is not None and self._located(row.image) in stale):
                    removed.write(data.rstrip(b"\r\n") + b"\n")
                else:
                    kept.write(data)
