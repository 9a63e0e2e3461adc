"""POPE's questions: read from the published files or built from annotations, and their answers."""

import collections
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from tvai_mca.eval.coco import Coco, draw
from tvai_mca.eval.records import Record, as_record, read_records

NEGATIVES = ("random", "popular", "adversarial")
_PER_ANSWER = 3  # each image gets this many questions answered "yes", and as many "no"


class Question(NamedTuple):
    id: int | str
    image: str
    text: str
    label: str


def read_questions(path: Path) -> list[Question]:
    """One question per record, or TVAI's records of several, which are numbered from 1."""
    questions: dict[int | str, Question] = {}
    for record in read_records(path):
        parts = [record]
        if isinstance(record["text"], list):
            texts, labels = record["text"], record["label"]
            if not isinstance(labels, list) or len(labels) != len(texts):
                raise ValueError(f'{record.origin} must have one "label" for each "text"')
            parts = [
                as_record(record | {"question_id": n, "text": text, "label": label}, record.origin)
                for n, (text, label) in enumerate(
                    zip(texts, labels, strict=True), len(questions) + 1
                )
            ]
        for part in parts:
            number, label = part.id("question_id"), part.text("label").strip().lower()
            if label not in ("yes", "no"):
                raise ValueError(f'{part.origin}: "label" must be yes or no; got {label!r}')
            if number in questions:
                raise ValueError(f"{part.origin} repeats question_id {number}")
            questions[number] = Question(
                number, part.text("image").strip(), part.text("text"), label
            )
    return list(questions.values())


def build_questions(coco: Coco, negatives: str, count: int, seed: int) -> list[Question]:
    """Questions on up to `count` of the images that have at least three classes in them."""
    frequency = collections.Counter(name for names in coco.labels.values() for name in names)
    together = collections.Counter((a, b) for s in coco.labels.values() for a in s for b in s)
    images = [i for i in coco.sample(len(coco.files), seed) if len(coco.labels[i]) >= _PER_ANSWER]
    if not images:
        raise ValueError(f"no image has {_PER_ANSWER} classes in it, which POPE needs")
    questions: list[Question] = []
    for image in images[:count]:
        present = coco.labels[image]
        shuffled = sorted(coco.classes, key=lambda name: draw(seed, image, name))
        absent = [name for name in shuffled if name not in present]
        if negatives == "popular":
            absent.sort(key=lambda name: -frequency[name])
        elif negatives == "adversarial":
            absent.sort(key=lambda name: -sum(together[name, other] for other in present))
        shown = [name for name in shuffled if name in present][:_PER_ANSWER]
        for pair in zip(shown, absent, strict=False):
            for name, label in zip(pair, ("yes", "no"), strict=True):
                text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
                questions.append(Question(len(questions) + 1, coco.files[image], text, label))
    return questions


def match_answers(questions: Sequence[Question], records: Sequence[Record]) -> list[str]:
    """Each question's answer: by id, or else by image and question, or else in order."""
    if len(records) != len(questions):
        raise ValueError(f"there are {len(questions)} questions, but {len(records)} answers")
    if any("question_id" in record for record in records):
        by_id = {record.id("question_id"): record for record in records}
        if missing := [question.id for question in questions if question.id not in by_id]:
            raise ValueError(f"question {missing[0]} has no answer; do both files count from 1?")
        records = [by_id[question.id] for question in questions]
    elif all(_image(record) and _asked(record) for record in records):
        by_image = collections.defaultdict(list)
        for record in records:
            by_image[_image(record)].append(record)
        records = [_take(by_image[PurePath(q.image).name], q) for q in questions]
    for question, record in zip(questions, records, strict=True):
        if not _fits(record, question):
            raise ValueError(f"{record.origin} answers another question than {question.id}")
    return [record.text("answer", "ans", "text") for record in records]


def _take(candidates: list[Record], question: Question) -> Record:
    for index, record in enumerate(candidates):
        if _fits(record, question):
            return candidates.pop(index)
    raise ValueError(f"question {question.id} has no answer")


def _fits(record: Record, question: Question) -> bool:
    """An answer's copy of its question may have a prompt around it."""
    asked, image = _asked(record), _image(record)
    same_image = not image or image == PurePath(question.image).name
    return same_image and (not asked or " ".join(question.text.split()) in " ".join(asked.split()))


def _asked(record: Record) -> str:
    keys = [key for key in ("question", "query", "prompt") if key in record]
    return record.text(*keys) if keys else ""


def _image(record: Record) -> str:
    return PurePath(record.text("image").strip()).name if "image" in record else ""
