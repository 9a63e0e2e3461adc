"""Matching POPE answers that another program wrote to their questions."""

import collections
import difflib
from collections.abc import Sequence
from typing import NamedTuple

from tvai_mca.eval.coco import image_id
from tvai_mca.eval.objects import words_of
from tvai_mca.eval.question_files import Question
from tvai_mca.eval.records import Id, Record

_SPLIT_STRIDE = 10_000_000  # LLaVA's one file numbers its splits from 1, 10000001 and 20000001
_ASKED = ("question", "query", "prompt")
_FRAME = {"is", "there", "a", "an", "in", "the", "image"}  # the words around a question's object


class Answers(NamedTuple):
    """Each question's answer. `split` says which part of the file they are, if it has several."""

    texts: list[str]
    split: str | None = None


def match_answers(questions: Sequence[Question], records: Sequence[Record], origin: str) -> Answers:
    """Match by id, or else by image and question, or else in order."""
    splits = _splits(questions, records)
    if len(splits) < 2:
        return Answers(_match(questions, records, origin, shift=next(iter(splits), 0)))
    matched, errors = [], []
    for number, (shift, own) in enumerate(splits.items(), 1):
        ids = [record.id("question_id") for record in own]
        name = f"split {number} of {len(splits)} (ids {min(ids)} to {max(ids)})"
        try:
            matched.append(Answers(_match(questions, own, name, shift), name))
        except ValueError as error:
            errors.append(str(error))
    if not matched:
        raise ValueError(f"no split of {origin} answers these questions: {'; '.join(errors)}")
    if len(matched) > 1:
        names = " and ".join(str(answers.split) for answers in matched)
        raise ValueError(
            f'{origin}: {names} fit these questions alike. Keep each answer\'s "prompt", '
            "or give one split alone."
        )
    return matched[0]


def _splits(questions: Sequence[Question], records: Sequence[Record]) -> dict[int, list[Record]]:
    """The records of each split, under the amount by which its ids exceed the questions'."""
    asked = {_split_start(question.id) for question in questions}
    if len(asked) > 1 or not all(record.has("question_id") for record in records):
        return {}
    start, splits = asked.pop(), collections.defaultdict(list)
    for record in records:
        splits[_split_start(record.id("question_id")) - start].append(record)
    return dict(sorted(splits.items()))


def _split_start(number: Id) -> int:
    return number - number % _SPLIT_STRIDE if isinstance(number, int) else 0


def _match(
    questions: Sequence[Question], records: Sequence[Record], origin: str, shift: int
) -> list[str]:
    if len(records) != len(questions):
        counts = f"{len(questions)} questions, but {len(records)} answers"
        raise ValueError(f"there are {counts} in {origin}")
    if any(record.has("question_id") for record in records):
        by_id = {record.id("question_id"): record for record in records}
        ids = [q.id + shift if isinstance(q.id, int) else q.id for q in questions]
        if missing := [number for number in ids if number not in by_id]:
            raise ValueError(
                f"question {missing[0]} has no answer in {origin}; do both files count from 1?"
            )
        records = [by_id[number] for number in ids]
    elif all(record.has("image") and record.has(*_ASKED) for record in records):
        by_image = collections.defaultdict(list)
        for record in records:
            by_image[image_id(record.id("image"))].append(record)
        records = [_take(by_image[image_id(q.image)], q, origin) for q in questions]
    return [_answer(record, question) for question, record in zip(questions, records, strict=True)]


def _take(candidates: list[Record], question: Question, origin: str) -> Record:
    for index, record in enumerate(candidates):
        if _asks(record.text(*_ASKED), question.text):
            return candidates.pop(index)
    left = [record.text(*_ASKED) for record in candidates]
    raise ValueError(
        f"question {question.id}, {question.text!r}, has no answer in {origin}; "
        f"the answers left for {question.image} are to {left}"
    )


def _answer(record: Record, question: Question) -> str:
    other = f"{record.origin} answers another question than {question.id}"
    if record.has("image") and image_id(record.id("image")) != image_id(question.image):
        raise ValueError(f"{other}: about {record['image']}, not {question.image}")
    if record.has(*_ASKED) and not _asks(record.text(*_ASKED), question.text):
        raise ValueError(f"{other}: {record.text(*_ASKED)!r}, not {question.text!r}")
    # "text" comes last, because a file with one of the others keeps its question there.
    text = record.text("answer", "ans", "response", "output", "text").strip()
    if text == question.text.strip() and not record.has("answer", "ans", *_ASKED):
        raise ValueError(f'{record.origin} has the question, but no "answer"')
    return text


def _asks(prompt: str, question: str) -> bool:
    """Whether a prompt holds the question, but for typing errors that leave its object alone."""
    words, wanted = words_of(prompt), words_of(question)
    starts = range(len(words) - len(wanted) + 1)
    return any(all(map(_same_word, words[start:], wanted)) for start in starts)


def _same_word(one: str, other: str) -> bool:
    """One wrong letter turns a cat into a car, so a name may only lose or gain one, if long."""
    if one == other:
        return True
    blocks = difflib.SequenceMatcher(None, one, other).get_matching_blocks()
    common = sum(block.size for block in blocks)
    if max(len(one), len(other)) - common > 1:
        return False
    return not _FRAME.isdisjoint((one, other)) or (len(one) != len(other) and common >= 6)
