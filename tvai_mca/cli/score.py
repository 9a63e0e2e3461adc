"""`tvai-mca score`: CHAIR or POPE for files and result folders that exist already."""

import collections
import itertools
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvai_mca.cli.notes import say
from tvai_mca.cli.tables import Table
from tvai_mca.eval import captions, questions
from tvai_mca.eval.answer_files import match_answers
from tvai_mca.eval.caption_files import IMAGE_KEYS, read_captions
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.question_files import Question, read_questions, stored_questions
from tvai_mca.eval.records import Id, Record, read_records
from tvai_mca.eval.results import Results, stored_run
from tvai_mca.eval.resuming import arms_of
from tvai_mca.eval.tally import Tally

Columns = dict[str, list[Record]]
# A column's size in words, its images, and its scores.
Scored = tuple[str, list[Id], Tally]


def run(options: Namespace) -> None:
    score, id_keys = (_pope, ["question_id"]) if options.task == "pope" else (_chair, IMAGE_KEYS)
    columns: Columns = {}
    for is_folder, paths in itertools.groupby(options.files, Path.is_dir):
        if not is_folder:
            columns |= _columns(list(paths), id_keys)
            continue
        for folder in paths:
            prefix = f"{folder}/" if len(options.files) > 1 else ""
            arms = _arms(folder, options.task, id_keys[0])
            columns |= {prefix + arm: rows for arm, rows in arms.items()}
    sizes, images, tallies = zip(*score(options, columns), strict=True)
    alone = len(columns) == 1
    for name, size in zip(columns, sizes, strict=True):
        print(size if alone else f"{name}: {size}")
    paired = all(own == images[0] for own in images) and len(set(images[0])) == len(images[0])
    names = ["score"] if alone and not options.files[0].is_dir() else list(columns)
    rows = dict(zip(names, columns.values(), strict=True))
    print(Table.of(dict(zip(names, tallies, strict=True)), rows, paired).text())


def _arms(folder: Path, task: str, key: str) -> Columns:
    """A column for each arm of a result folder that has rows, with the rows that they all have."""
    run, results = stored_run(folder), Results(folder, key)
    if run is None or run.get("task") != task:
        raise ValueError(f"{folder} is no result folder of `tvai-mca eval {task}`")
    arms = {arm: results.read(arm) for arm in arms_of(run)}
    for arm in [arm for arm, rows in arms.items() if not rows]:
        say(f"{arm} is left out, as it has no rows in {folder}")
        del arms[arm]
    ids = [set(rows) for rows in arms.values()]
    if not (common := set.intersection(*ids) if ids else set()):
        raise ValueError(f"{folder} has no rows yet that all its arms share")
    if len(common) < len(run["images" if task == "chair" else "questions"]):
        say(f"{folder} is unfinished, so only the {len(common)} rows that all arms have are scored")
    truth = results.truth()
    for rows in arms.values():
        for image in (image for image in rows if str(image) in truth):
            rows[image]["truth"] = truth[str(image)]
    return {arm: [row for own, row in rows.items() if own in common] for arm, rows in arms.items()}


def _columns(paths: Sequence[Path], id_keys: Sequence[str]) -> Columns:
    """A column for each file, or for the numbered parts of one, as in `tvai.<process>.jsonl`."""
    groups: dict[str, Columns] = collections.defaultdict(dict)
    for path in paths:
        records = read_records(path)
        pattern = path.with_name(re.sub(r"(?<=[._-])\d+$", "*", path.stem) + path.suffix)
        groups[str(pattern)][str(path)] = records
    columns: Columns = {}
    for name, parts in groups.items():
        ids = [{r.id(*id_keys) for r in part if r.has(*id_keys)} for part in parts.values()]
        # Files that share an id are runs of their own, whatever their names.
        if len(parts) > 1 and all(ids) and len(set().union(*ids)) == sum(map(len, ids)):
            parts = {name: [record for part in parts.values() for record in part]}
        columns |= parts
    return columns


def _chair(options: Namespace, columns: Columns) -> Iterator[Scored]:
    vocabulary = load_vocabulary(options.synonyms)
    coco = options.coco and Coco(options.coco, options.split)
    for records in columns.values():
        rows = sorted(read_captions(records, coco, vocabulary), key=lambda row: str(row.image))
        images, texts, truth = map(list, zip(*rows, strict=True))
        tally = captions.tally(texts, truth, vocabulary, options.drop_repeats)
        yield f"{len(rows)} captions of {len(set(images))} images", images, tally


def _questions(options: Namespace, columns: Columns) -> list[Question]:
    """Those of `--questions`, or else those that the first result folder has answered."""
    if options.questions is not None:
        return read_questions(options.questions)
    if not options.files[0].is_dir() or (run := stored_run(options.files[0])) is None:
        raise ValueError("give --questions, or a result folder first")
    answered = {row.id("question_id") for row in next(iter(columns.values()))}
    return [question for question in stored_questions(run) if question.id in answered]


def _pope(options: Namespace, columns: Columns) -> Iterator[Scored]:
    asked = _questions(options, columns)
    labels, images = [q.label for q in asked], [q.image for q in asked]
    for name, records in columns.items():
        texts, split = match_answers(asked, records, name)
        size = f"{len(asked)} answers, {options.rule} rule"
        if split:
            size += f"; {split} answers {(options.questions or options.files[0]).name}"
        yield size, [*dict.fromkeys(images)], questions.tally(texts, labels, images, options.rule)
