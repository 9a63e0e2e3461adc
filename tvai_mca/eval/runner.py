"""Asking a model many things, in batches, across processes, resumably."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from accelerate import PartialState
from tqdm.auto import tqdm

from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.pictures import load_picture
from tvai_mca.eval.results import Results
from tvai_mca.method.settings import Settings


class Item(NamedTuple):
    """One thing to ask. `row` starts its row of results, and holds its id."""

    row: dict[str, Any]
    picture: Path
    prompt: str


class Job(NamedTuple):
    """`field` names the model's text in a row. `run` is all else that the results depend on."""

    assistant: Assistant
    results: Results
    field: str
    run: Mapping[str, Any]
    new_tokens: int
    batch_size: int

    def answers(self, items: Sequence[Item], arms: Mapping[str, Settings]) -> dict[str, list[str]]:
        """Each arm's text for each item, in every process. Only what is not stored is computed."""
        state, results = PartialState(), self.results
        run = {**self.run, "max_new_tokens": self.new_tokens}
        run["settings"] = {arm: settings.to_json() for arm, settings in arms.items()}
        with contextlib.ExitStack() as stack:
            if state.is_main_process:
                stack.enter_context(_lock(results.folder))
                digest = functools.cache(_digest)
                pictures = {item.row[results.key]: digest(item.picture) for item in items}
                results.claim(run, pictures, state.num_processes)
            state.wait_for_everyone()
            done = {arm: results.read(arm) for arm in arms}
            state.wait_for_everyone()
            left = [i for i in items if any(i.row[results.key] not in done[arm] for arm in arms)]
            own = left[state.process_index :: state.num_processes]
            quiet = None if state.is_main_process else True  # None: only on a terminal
            with tqdm(total=len(own) * len(arms), unit="answer", disable=quiet) as progress:
                for first in range(0, len(own), self.batch_size):
                    self._ask(own[first : first + self.batch_size], arms, done, progress)
            state.wait_for_everyone()
            stored = {arm: results.read(arm) for arm in arms}
        ids = [item.row[results.key] for item in items]
        return {arm: [rows[key].text(self.field) for key in ids] for arm, rows in stored.items()}

    def _ask(
        self,
        batch: Sequence[Item],
        arms: Mapping[str, Settings],
        done: Mapping[str, Mapping[Any, Any]],
        progress: tqdm,
    ) -> None:
        key, load = self.results.key, functools.cache(load_picture)
        needed = {a: s for a, s in arms.items() if any(i.row[key] not in done[a] for i in batch)}
        progress.update(len(batch) * (len(arms) - len(needed)))
        inputs = self.assistant.encode([load(i.picture) for i in batch], [i.prompt for i in batch])
        for arm, texts in self.assistant.answer(inputs, needed, self.new_tokens):
            rows = (item.row | {self.field: text} for item, text in zip(batch, texts, strict=True))
            new = [row for row in rows if row[key] not in done[arm]]
            self.results.append(arm, PartialState().process_index, new)
            progress.update(len(batch))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _lock(folder: Path) -> Any:
    try:
        return filelock.FileLock(folder / "run.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
