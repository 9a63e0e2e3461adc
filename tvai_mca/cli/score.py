"""`tvai-mca score`: CHAIR or POPE for files that exist already."""

import collections
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvai_mca.cli.tables import print_scores
from tvai_mca.eval import captions, questions
from tvai_mca.eval.answer_files import match_answers
from tvai_mca.eval.caption_files import IMAGE_KEYS, read_captions
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.question_files import read_questions
from tvai_mca.eval.records import Id, Record, read_records
from tvai_mca.eval.tally import Tally

Columns = dict[str, list[Record]]
# A column's size in words, its images, and its scores.
Scored = tuple[str, list[Id], Tally]


def run(options: Namespace) -> None:
    score, id_keys = (_pope, ["question_id"]) if options.task == "pope" else (_chair, IMAGE_KEYS)
    columns = _columns(options.files, id_keys)
    sizes, images, tallies = zip(*score(options, columns), strict=True)
    alone = len(columns) == 1
    for name, size in zip(columns, sizes, strict=True):
        print(size if alone else f"{name}: {size}")
    paired = all(own == images[0] for own in images) and len(set(images[0])) == len(images[0])
    print_scores(dict(zip(["score"] if alone else columns, tallies, strict=True)), paired)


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


def _pope(options: Namespace, columns: Columns) -> Iterator[Scored]:
    asked = read_questions(options.questions)
    labels, images = [q.label for q in asked], [q.image for q in asked]
    for name, records in columns.items():
        texts, split = match_answers(asked, records, name)
        size = f"{len(asked)} answers, {options.rule} rule"
        if split:
            size += f"; {split} answers {options.questions.name}"
        yield size, [*dict.fromkeys(images)], questions.tally(texts, labels, images, options.rule)
