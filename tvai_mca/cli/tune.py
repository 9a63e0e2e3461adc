"""`tvai-mca tune`: learn a table on some of the photos, and report on the others."""

import dataclasses
import functools
import hashlib
import json
import math
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState

from tvai_mca.cli.jobs import open_engine
from tvai_mca.cli.model import given_settings, resolve
from tvai_mca.cli.tables import Table
from tvai_mca.eval import labels as label_files
from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.engine import Sampling
from tvai_mca.eval.job import Job
from tvai_mca.eval.labels import Labels, Photo
from tvai_mca.eval.results import Results, stored_run
from tvai_mca.eval.runner import Runner, digest, lock
from tvai_mca.eval.scene import Scene
from tvai_mca.eval.tally import Tally
from tvai_mca.eval.transformers_engine import TransformersEngine
from tvai_mca.files import write_object
from tvai_mca.learn.choose import choose_mix, objection
from tvai_mca.learn.exam import Exam
from tvai_mca.learn.figure import draw_tables
from tvai_mca.learn.fit import Fit, with_table
from tvai_mca.learn.lessons import Teacher
from tvai_mca.method.settings import Settings

# One photo in this many is kept for the report.
_REPORT_EVERY = 3
# The keys and values that a process keeps between rounds, unless one batch has more.
_POOL_BYTES = 2**31
_MOST_CHOICE_PHOTOS = 256
_MOST_LEARNED_TOKENS = 128
_OUTPUTS = ("settings.json", "learned.json", "tables.png")


def run(options: Namespace) -> None:
    folder = options.output
    if not any(stored_run(folder / name) for name in ("learn", "held-out")):
        for path in (folder / name for name in _OUTPUTS):
            if path.exists():
                raise ValueError(f"{path} is not from this run; move it, or use another folder")
    changes, labels = given_settings(options), _read_labels(options)
    unseen = labels.photos[1::_REPORT_EVERY]
    seen = [photo for n, photo in enumerate(labels.photos) if n % _REPORT_EVERY != 1]
    engine = open_engine(options, stored_run(folder / "learn"))
    assistant, start = engine.assistant, resolve(engine.settings, options.preset, changes)
    assistant.model.requires_grad_(False)
    tuning = _Tuning(
        options,
        assistant,
        labels,
        dataclasses.replace(assistant.stock(start), positions=start.positions),
    )
    with lock(folder):
        mix, learned = tuning.learn(seen)
        arms = {"stock": assistant.stock(start), "tuned": learned}
        if options.preset is not None or changes:
            arms["start"] = start
        report = tuning.examine("report", unseen, arms, whole=True)
        if PartialState().is_main_process:
            print(
                f"Learned on {len(seen)} photos. The dial from recall to precision is at {mix:.0%}."
            )
            _conclude(folder, arms, report, len(unseen), options.recall)


class _Tuning:
    def __init__(
        self, options: Namespace, assistant: Assistant, labels: Labels, stock: Settings
    ) -> None:
        self.options, self.assistant, self.labels, self.stock = options, assistant, labels, stock
        batch_bytes = options.batch_size * assistant.prefilled_bytes(labels.photos[0].path)
        batches = max(1, _POOL_BYTES // batch_bytes)
        self.pool_size = batches * options.batch_size * PartialState().num_processes
        self.look = functools.lru_cache(batches)(functools.partial(Scene, assistant))
        engine, greedy = TransformersEngine(assistant, self.look), Sampling(options.max_new_tokens)
        self.runner = Runner(engine, greedy, options.seed, options.batch_size)

    def learn(self, photos: list[Photo]) -> tuple[float, Settings]:
        """Photos that fit in one pool also set the dial. Of more, some are kept back for that."""
        options, choice = self.options, photos
        if len(photos) > self.pool_size:
            count = min(_MOST_CHOICE_PHOTOS, len(photos) // 4 + 1)
            choice, photos = photos[:count], photos[count:]
        job = self._job("learn")
        if PartialState().is_main_process:
            job.results.claim({**job.about, **self.runner.identity({})})
        facts = [(digest(photo.path), sorted(photo.objects)) for photo in photos]
        how = options.seed, options.batch_size, PartialState().num_processes, self.stock.to_json()
        new_tokens = min(options.max_new_tokens, _MOST_LEARNED_TOKENS)
        pools = math.ceil(len(photos) / self.pool_size)
        taught = self.labels._replace(photos=photos)
        first, *_, last = Fit(
            Teacher(self.assistant, taught, self.stock, options.prompt, new_tokens),
            [photos[n::pools] for n in range(pools)],
            lambda paths: self.look(paths, self.stock.positions),
            options.batch_size,
            options.seed,
            options.output / "learn/state.pt",
            _hash([facts, self.labels.vocabulary.spellings(), how]),
        ).run()

        def mixed(share: float) -> Settings:
            return with_table(self.stock, torch.lerp(first, last, share).round(decimals=3))

        shares = np.linspace(0, 1, max(2, options.candidates)).tolist()
        arms = {"stock": self.stock} | {f"mix{n}": mixed(share) for n, share in enumerate(shares)}
        (tallies,) = self.examine("choice", choice, arms, whole=False).values()
        mix = choose_mix(
            tallies.pop("stock"), dict(zip(shares, tallies.values(), strict=True)), options.recall
        )
        return mix, mixed(mix)

    def examine(
        self, name: str, photos: list[Photo], arms: Mapping[str, Settings], whole: bool
    ) -> dict[str, dict[str, Tally]]:
        """An arm's rows are stored under a hash of its settings, which another run may change."""
        stored = {arm: f"{arm}-{_hash(settings.to_json())[:8]}" for arm, settings in arms.items()}
        by_file = {stored[arm]: settings for arm, settings in arms.items()}
        labels, options = self.labels._replace(photos=photos), self.options
        exam = Exam(labels, options.prompt, options.drop_repeats, whole)
        parts = exam.tallies(self._job(name), by_file)
        return {title: {arm: own[stored[arm]] for arm in arms} for title, own in parts.items()}

    def _job(self, name: str) -> Job:
        about = {"task": "tune", "prompt": self.options.prompt}
        return Job(self.runner, Results(self.options.output / name, "id"), "answer", about)


def _read_labels(options: Namespace) -> Labels:
    sample = options.synonyms, options.images, options.seed
    if (options.coco is None) == (options.labels is None):
        raise ValueError("tune needs either --coco or --labels")
    if options.labels is not None:
        labels = label_files.from_file(options.labels, *sample)
    else:
        labels = label_files.from_coco(Coco(options.coco, options.split), *sample)
    if len(labels.photos) < 2:
        raise ValueError("tune needs at least two images: one to learn on, and one to report on")
    return labels


def _conclude(
    folder: Path,
    arms: Mapping[str, Settings],
    report: Mapping[str, Mapping[str, Tally]],
    count: int,
    recall: float,
) -> None:
    print(f"On {count} other photos, which neither learning nor that choice has seen:")
    for title, tallies in report.items():
        print(f"\n{title}")
        print(Table.of(tallies).text())
    fault = objection(report.values(), recall)
    preset, learned, figure = (folder / name for name in _OUTPUTS)
    _write_settings(learned, arms["tuned"])
    _write_settings(preset, arms["stock" if fault else "tuned"])
    draw_tables(arms["tuned"], figure)
    print(f"\n{figure} shows the table.")
    if fault is None:
        print(f"To use the tuned settings: --preset {preset}")
    else:
        print(f"The table is in {learned}, but {fault}. So {preset} holds stock.")


def _write_settings(path: Path, settings: Settings) -> None:
    """Leave the defaults out, so that the file cannot turn another checkpoint's MCA off."""
    write_object(path, {k: x for k, x in settings.to_json().items() if x not in ("raster", None)})


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
