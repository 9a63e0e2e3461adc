"""A run of `eval` or `tune`: every arm answers every item, into a result folder."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import PartialState
from PIL.Image import Image

from tvai_mca.eval.engine import Answer, BadPictureError
from tvai_mca.eval.pictures import load_picture
from tvai_mca.eval.records import Record
from tvai_mca.eval.results import Results
from tvai_mca.eval.runner import Runner, Task, digest, lock
from tvai_mca.method.settings import Settings


class Item(NamedTuple):
    """One thing to ask. `row` starts its row of results, and holds its id."""

    row: dict[str, Any]
    picture: Path
    prompt: str
    new_tokens: int | None = None  # by default, the runner's


class Job(NamedTuple):
    """`field` names the model's text in a row. `about` is what else the results depend on."""

    runner: Runner
    results: Results
    field: str
    about: Mapping[str, Any]

    def rows(self, items: Sequence[Item], arms: Mapping[str, Settings]) -> dict[str, list[Record]]:
        """Each arm's row for each item, in every process. Only what is not stored is computed."""
        state, results, key = PartialState(), self.results, self.results.key
        with lock(results.folder):
            if state.is_main_process:
                digest_of = functools.cache(digest)
                pictures = {item.row[key]: digest_of(item.picture) for item in items}
                run = {**self.about, **self.runner.identity(arms)}
                results.claim(run, pictures, state.num_processes)
            state.wait_for_everyone()
            done = {arm: results.read(arm) for arm in arms}
            state.wait_for_everyone()
            tasks = [
                Task(row, arm, picture, prompt, new_tokens)
                for row, picture, prompt, new_tokens in items
                for arm in arms
                if row[key] not in done[arm]
            ]
            self.runner.run(tasks, arms, self)
            state.wait_for_everyone()
            stored = {arm: results.read(arm) for arm in arms}
        return {arm: [own[item.row[key]] for item in items] for arm, own in stored.items()}

    def load(self, path: Path) -> Image:
        return load_picture(path)

    def save(self, answers: Sequence[tuple[Task, Answer]]) -> None:
        rows = (
            task.key | {self.field: text, "tokens": len(tokens), "seconds": seconds}
            for task, (text, tokens, seconds) in answers
        )
        self.results.append(answers[0][0].arm, PartialState().process_index, rows)

    def fail(self, error: BadPictureError) -> None:
        raise error  # a score without this picture would be another score
