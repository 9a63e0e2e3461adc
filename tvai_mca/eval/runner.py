"""Asking an engine many things: in batches, across processes, with the pictures loaded ahead."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import filelock
import torch
from accelerate import PartialState
from PIL.Image import Image
from tqdm.auto import tqdm

from tvai_mca.eval.coco import seed_of
from tvai_mca.eval.engine import Answer, Ask, BadPictureError, Engine, Order, Sampling
from tvai_mca.method.settings import Settings

T = TypeVar("T")
_LOADERS = 4  # threads


class Task(NamedTuple):
    """One answer to get. `key` is the caller's own name for it."""

    key: Any
    arm: str
    picture: Path
    prompt: str
    new_tokens: int | None = None  # by default, the runner's


class Client(Protocol):
    """Where a run's pictures come from, and where its answers go."""

    def load(self, path: Path) -> Image:
        """Called from other threads. It may raise `BadPictureError`."""

    def save(self, answers: Sequence[tuple[Task, Answer]]) -> None:
        """Keep some answers of one arm."""

    def fail(self, error: BadPictureError) -> None:
        """Raise the error to stop the run, or return to go on without that picture."""


class Runner(NamedTuple):
    """`batch_size` counts pictures. A sampled answer depends on `seed`, but not on its batch."""

    engine: Engine
    sampling: Sampling
    seed: int
    batch_size: int

    def identity(self, arms: Mapping[str, Settings]) -> dict[str, Any]:
        """All that answers depend on, beside pictures and prompts. Defaults are left out."""
        run, defaults = self.engine.identity(), Sampling._field_defaults
        run |= {name: x for name, x in self.sampling._asdict().items() if x != defaults.get(name)}
        if self.sampling.temperature:
            run["seed"] = self.seed
        if arms:
            run["settings"] = {arm: settings.to_json() for arm, settings in arms.items()}
        return run

    def run(self, tasks: Sequence[Task], arms: Mapping[str, Settings], client: Client) -> None:
        """Do this process's share of the tasks, which every process is given alike."""
        by_picture: dict[Path, list[Task]] = collections.defaultdict(list)
        for task in tasks:
            by_picture[task.picture].append(task)
        batches = own_batches(list(by_picture), self.batch_size)
        total = sum(len(by_picture[path]) for batch in batches for path in batch)
        quiet = None if total and PartialState().is_main_process else True  # None: on a terminal
        with (
            ThreadPoolExecutor(_LOADERS) as pool,
            tqdm(total=total, unit="answer", disable=quiet) as progress,
        ):

            def start(batch: Sequence[Path]) -> dict[Path, Future[Image]]:
                return {path: pool.submit(client.load, path) for path in batch}

            ahead = start(batches[0] if batches else ())
            for following in [*batches[1:], ()]:
                loading, ahead = ahead, start(following)
                left = [task for path in loading for task in by_picture[path]]
                while left:
                    try:
                        for answers in self._answer(left, arms, loading):
                            client.save(answers)
                            progress.update(len(answers))
                            saved = {id(task) for task, _ in answers}
                            left = [task for task in left if id(task) not in saved]
                    except BadPictureError as error:
                        client.fail(error)
                        progress.update(sum(task.picture == error.path for task in left))
                        left = [task for task in left if task.picture != error.path]
                    except torch.OutOfMemoryError:
                        raise OSError("out of memory; go on with a lower --batch-size") from None

    def _answer(
        self,
        tasks: Sequence[Task],
        arms: Mapping[str, Settings],
        loading: Mapping[Path, Future[Image]],
    ) -> Iterator[list[tuple[Task, Answer]]]:
        pictures = {task.picture: loading[task.picture].result() for task in tasks}
        entries = {path: entry for entry, path in enumerate(pictures)}
        groups: dict[tuple[str, int], list[Task]] = collections.defaultdict(list)
        for task in tasks:
            groups[task.arm, task.new_tokens or self.sampling.max_new_tokens].append(task)
        orders = [
            Order(
                [Ask(entries[task.picture], task.prompt, self._seed_of(task)) for task in group],
                arms[arm],
                self.sampling._replace(max_new_tokens=limit),
            )
            for (arm, limit), group in groups.items()
        ]
        for own, answers in zip(groups.values(), self.engine.answer(pictures, orders), strict=True):
            yield list(zip(own, answers, strict=True))

    def _seed_of(self, task: Task) -> int:
        return seed_of(self.seed, task.picture.name, task.prompt)


def own_batches(items: Sequence[T], size: int, process: int | None = None) -> list[Sequence[T]]:
    """A process's share of the items, by default this one's, in batches."""
    state = PartialState()
    own = items[state.process_index if process is None else process :: state.num_processes]
    return [own[first : first + size] for first in range(0, len(own), size)]


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def lock(folder: Path) -> Any:
    """A context in which no other run writes to the folder."""
    if not PartialState().is_main_process:
        return contextlib.nullcontext()
    try:
        return filelock.FileLock(folder / "run.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
