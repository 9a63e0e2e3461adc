"""POPE's questions: read from the published files or built from annotations."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tvai_mca.eval.coco import Coco, draw
from tvai_mca.eval.records import Id, Record, as_record, as_records, read_records

NEGATIVES = ("random", "popular", "adversarial")
QUESTION = "Is there {} in the image?"
_KEYS = ("question_id", "image", "text", "label")
_PER_ANSWER = 3  # each image gets this many questions answered "yes", and as many "no"


class Question(NamedTuple):
    id: Id
    image: str
    text: str
    label: str

    def record(self) -> dict[str, Id]:
        """As the published files have it."""
        return dict(zip(_KEYS, self, strict=True))


def read_questions(path: Path) -> list[Question]:
    return _questions(read_records(path))


def stored_questions(run: Record) -> list[Question]:
    """Those of a result folder, which keeps each as a list."""
    try:
        records = [dict(zip(_KEYS, own, strict=True)) for own in run["questions"]]
    except (TypeError, ValueError):
        raise ValueError(f'{run.origin} has no list of "questions"') from None
    return _questions(as_records(records, f"{run.origin}, question"))


def _questions(records: Iterable[Record]) -> list[Question]:
    """One question per record, or TVAI's records of several, which are numbered from 1."""
    questions: dict[Id, Question] = {}
    for record in records:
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
    images = [i for i in coco.sample(len(coco.files), seed) if len(coco.labels[i]) >= _PER_ANSWER]
    if not images:
        raise ValueError(f"no image has {_PER_ANSWER} classes in it, which POPE needs")
    pick = pope_objects(coco.labels.values(), coco.classes, negatives, seed)
    asked = ((coco.files[i], *own) for i in images[:count] for own in pick(i, coco.labels[i]))
    return [
        Question(n, file, question(name), label) for n, (file, name, label) in enumerate(asked, 1)
    ]


def pope_objects(
    labels: Collection[Collection[str]], classes: Collection[str], negatives: str, seed: int
) -> Callable[[Id, Collection[str]], Iterator[tuple[str, str]]]:
    """A function from an image and its objects to the objects to ask about, with the answers."""
    frequency = collections.Counter(name for names in labels for name in names)
    together = collections.Counter((a, b) for names in labels for a in names for b in names)

    def pick(image: Id, present: Collection[str]) -> Iterator[tuple[str, str]]:
        shuffled = sorted(classes, key=lambda name: draw(seed, image, name))
        absent = [name for name in shuffled if name not in present]
        if negatives == "popular":
            absent.sort(key=lambda name: -frequency[name])
        elif negatives == "adversarial":
            absent.sort(key=lambda name: -sum(together[name, other] for other in present))
        shown = [name for name in shuffled if name in present][:_PER_ANSWER]
        for pair in zip(shown, absent, strict=False):
            yield from zip(pair, ("yes", "no"), strict=True)

    return pick


def question(name: str, form: str = QUESTION) -> str:
    return form.format(f"{'an' if name[0] in 'aeiou' else 'a'} {name}")
