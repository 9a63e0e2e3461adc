"""`tvai-mca eval`: the stock model beside any number of arms, on CHAIR or POPE."""

import functools
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import PartialState

from tvai_mca.cli import plot
from tvai_mca.cli.arms import Arm
from tvai_mca.cli.jobs import given_sampling, open_engine
from tvai_mca.cli.model import check_preset, given_settings, resolve, summary
from tvai_mca.cli.notes import say
from tvai_mca.cli.tables import Table
from tvai_mca.eval import captions, questions
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.job import Item, Job
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.question_files import build_questions, read_questions, stored_questions
from tvai_mca.eval.records import Record
from tvai_mca.eval.results import FORMAT, Results, stored_run
from tvai_mca.eval.resuming import arms_of
from tvai_mca.eval.runner import Runner, lock
from tvai_mca.eval.tally import Tally
from tvai_mca.files import write_json, write_text
from tvai_mca.method.settings import Settings

_FOR_EVERY_ARM = ("backend", "instruction_start")  # these belong to the machine and to the model


class _Test(NamedTuple):
    """`key` and `field` name a row's id and text. `scoring` is what only the scores depend on."""

    size: str
    items: list[Item]
    key: str
    field: str
    about: dict[str, Any]
    score: Callable[[Sequence[str]], Tally]
    scoring: dict[str, Any]
    truth: Sequence[set[str]] = ()


def run(options: Namespace) -> None:
    sampling, (given, common) = given_sampling(options), _given_arms(options)
    test = (_chair if options.task == "chair" else _pope)(options)
    engine = open_engine(options, stored_run(options.output))
    arms = {"stock": engine.assistant.stock(engine.settings(**common))}
    arms |= {arm.name: resolve(engine.settings, arm.preset, common | arm.changes) for arm in given}
    runner = Runner(engine, sampling, options.seed, options.batch_size)
    results = Results(options.output, test.key)
    Job(runner, results, test.field, {"task": options.task} | test.about).rows(test.items, arms)
    if PartialState().is_main_process:
        with lock(options.output):
            _report(test, results, f"{options.model} on {test.size}")


def _given_arms(options: Namespace) -> tuple[list[Arm], dict[str, Any]]:
    """The arms beside stock, and the settings that they all share."""
    own, arms = given_settings(options), list(options.arms or ())
    for arm in arms:
        check_preset(arm.preset, "--arm")
    common = {name: own.pop(name) for name in _FOR_EVERY_ARM if name in own}
    if own or options.preset is not None or not arms:
        arms.insert(0, Arm("tvai", options.preset, own))
    names = [arm.name.casefold() for arm in arms]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two arms are named {twice[0]}; name them as in --arm NAME=PRESET")
    return arms, common


def _chair(options: Namespace) -> _Test:
    coco = Coco(options.coco, options.split)
    images, vocabulary = (
        coco.sample(options.images, options.seed),
        load_vocabulary(options.synonyms),
    )
    truth = [coco.truth(image, vocabulary) for image in images]
    items = [Item({"image_id": i}, coco.path(coco.files[i]), options.prompt) for i in images]

    def score(texts: Sequence[str]) -> Tally:
        return captions.tally(texts, truth, vocabulary, options.drop_repeats)

    score([""] * len(images))  # finds a fault in the truth before any model loads
    size, about = f"{len(images)} images", {"prompt": options.prompt, "images": images}
    scoring = {"drop_repeats": options.drop_repeats}
    return _Test(size, items, "image_id", "caption", about, score, scoring, truth)


def _pope(options: Namespace) -> _Test:
    coco = Coco(options.coco, options.split)
    if options.questions is None:
        asked = build_questions(coco, options.negatives, options.images, options.seed)
    else:
        asked = read_questions(options.questions)
        kept = set(list(dict.fromkeys(q.image for q in asked))[: options.images])
        asked = [q for q in asked if q.image in kept]
    items = [Item(q.record(), coco.path(q.image), q.text) for q in asked]
    labels, images = [q.label for q in asked], [q.image for q in asked]
    size = f"{len(asked)} questions about {len(set(images))} images"
    scoring = {"rule": options.rule}
    score = functools.partial(questions.tally, labels=labels, images=images, **scoring)
    return _Test(size, items, "question_id", "answer", {"questions": asked}, score, scoring)


def _report(test: _Test, results: Results, title: str) -> None:
    """Print and save the table of every arm in the folder that has all the items."""
    run, ids = stored_run(results.folder), [item.row[test.key] for item in test.items]
    assert run is not None
    arms, rows = arms_of(run), {}
    for arm in arms:
        if missing := len(set(ids) - (own := results.read(arm)).keys()):
            say(f"{arm} is left out, as it lacks {missing} rows")
        else:
            rows[arm] = [own[key] for key in ids]
    tallies = {arm: test.score([row.text(test.field) for row in own]) for arm, own in rows.items()}
    table, shown = Table.of(tallies, rows), {arm: arms[arm] for arm in rows}
    legend = [f"{arm}: {summary(settings)}" for arm, settings in shown.items() if arm != "stock"]
    print(title, *legend, "", table.text(), sep="\n")

    if test.truth:
        results.keep_truth(dict(zip(ids, test.truth, strict=True)))
    notes = "".join(f"\n- {line}" for line in legend)
    writers: dict[str, Callable[[Path], Any]] = {
        "table.json": lambda path: write_json(path, _as_json(test, run, shown, table)),
        "table.md": lambda path: write_text(path, f"{title}\n\n{table.markdown()}\n{notes}"),
    }
    if run["task"] == "chair":
        writers["table.png"] = lambda path: plot.draw(table, title).savefig(path, dpi=110)
    else:
        records = [question.record() for question in stored_questions(run)]
        writers["questions.json"] = lambda path: write_json(path, records)
    for name, write in writers.items():
        if results.reserve(name):
            write(results.folder / name)
        else:
            path = results.folder / name
            say(f"{path} is not from this run, so it is kept")


def _as_json(
    test: _Test, run: Record, arms: Mapping[str, Settings], table: Table
) -> dict[str, Any]:
    about = {name: x for name, x in run.items() if name not in ("settings", "images", "questions")}
    scores = {arm: {"settings": summary(arms[arm])} | own for arm, own in table.json().items()}
    sizes = {"images": table.n_images, "answers": len(test.items)}
    return {"format": FORMAT} | about | test.scoring | sizes | {"arms": scores}
