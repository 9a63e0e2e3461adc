"""Asking a model many things, in batches, across processes, resumably."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock
from accelerate import PartialState
from tqdm.auto import tqdm

from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.results import Results
from tvai_mca.eval.scene import Ask, Scene
from tvai_mca.method.settings import Settings

T = TypeVar("T")


class Item(NamedTuple):
    """One thing to ask. `row` starts its row of results, and holds its id."""

    row: dict[str, Any]
    picture: Path
    prompt: str
    new_tokens: int | None = None  # by default, the job's


class Job(NamedTuple):
    """`field` names the model's text in a row. `run` is all else that the results depend on."""

    assistant: Assistant
    results: Results
    field: str
    run: Mapping[str, Any]
    new_tokens: int
    batch_size: int
    look: Callable[[tuple[Path, ...], str], Scene] | None = None  # for scenes that outlive the job

    def answers(self, items: Sequence[Item], arms: Mapping[str, Settings]) -> dict[str, list[str]]:
        """Each arm's text for each item, in every process. Only what is not stored is computed."""
        state, results = PartialState(), self.results
        run = {**self.run, "max_new_tokens": self.new_tokens}
        run["settings"] = {arm: settings.to_json() for arm, settings in arms.items()}
        with lock(results.folder):
            if state.is_main_process:
                digest_of = functools.cache(digest)
                pictures = {item.row[results.key]: digest_of(item.picture) for item in items}
                results.claim(run, pictures, state.num_processes)
            state.wait_for_everyone()
            done = {arm: results.read(arm) for arm in arms}
            state.wait_for_everyone()
            left = [i for i in items if any(i.row[results.key] not in done[arm] for arm in arms)]
            by_picture: dict[Path, list[Item]] = {}
            for item in left:
                by_picture.setdefault(item.picture, []).append(item)
            batches = own_batches(list(by_picture), self.batch_size)
            total = sum(len(by_picture[path]) for batch in batches for path in batch) * len(arms)
            quiet = None if state.is_main_process else True  # None: only on a terminal
            with tqdm(total=total, unit="answer", disable=quiet) as progress:
                for batch in batches:
                    self._ask({path: by_picture[path] for path in batch}, arms, done, progress)
            state.wait_for_everyone()
            stored = {arm: results.read(arm) for arm in arms}
        ids = [item.row[results.key] for item in items]
        return {arm: [rows[key].text(self.field) for key in ids] for arm, rows in stored.items()}

    def _ask(
        self,
        batch: Mapping[Path, Sequence[Item]],
        arms: Mapping[str, Settings],
        done: Mapping[str, Mapping[Any, Any]],
        progress: tqdm,
    ) -> None:
        """Arms with the same positions share one encoding and prefill of each picture."""
        look = self.look or functools.cache(functools.partial(Scene, self.assistant))
        key = self.results.key
        asked = [(entry, item) for entry, items in enumerate(batch.values()) for item in items]
        for arm, settings in arms.items():
            left = [(entry, item) for entry, item in asked if item.row[key] not in done[arm]]
            for limit in dict.fromkeys(item.new_tokens for _, item in left):
                own = [(entry, item) for entry, item in left if item.new_tokens == limit]
                scene = look(tuple(batch), settings.positions)
                asks = [Ask(entry, item.prompt) for entry, item in own]
                texts = self.assistant.decode(
                    scene.answers(asks, settings, limit or self.new_tokens)
                )
                rows = (item.row | {self.field: x} for (_, item), x in zip(own, texts, strict=True))
                self.results.append(arm, PartialState().process_index, rows)
            progress.update(len(asked))


def own_batches(items: Sequence[T], size: int, process: int | None = None) -> list[Sequence[T]]:
    """A process's share of the items, by default this one's, in batches."""
    state = PartialState()
    own = items[state.process_index if process is None else process :: state.num_processes]
    return [own[first : first + size] for first in range(0, len(own), size)]


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def lock(folder: Path) -> Any:
    """A context in which no other run writes to the folder."""
    if not PartialState().is_main_process:
        return contextlib.nullcontext()
    try:
        return filelock.FileLock(folder / "run.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
