"""POPE's questions: read from the published files or built from annotations."""

import collections
from pathlib import Path
from typing import NamedTuple

from tvai_mca.eval.coco import Coco, draw
from tvai_mca.eval.records import Id, as_record, read_records

NEGATIVES = ("random", "popular", "adversarial")
_PER_ANSWER = 3  # each image gets this many questions answered "yes", and as many "no"


class Question(NamedTuple):
    id: Id
    image: str
    text: str
    label: str


def read_questions(path: Path) -> list[Question]:
    """One question per record, or TVAI's records of several, which are numbered from 1."""
    questions: dict[Id, Question] = {}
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
