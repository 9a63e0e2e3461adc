"""CHAIR, always with the length, recall and repetition that keep it honest."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence

import numpy as np

from tvai_mca.eval.objects import Vocabulary, load_vocabulary, words_of
from tvai_mca.eval.tally import Tally

PROMPT = "Please help me describe the image in detail."


@dataclasses.dataclass(frozen=True)
class ChairScore:
    """Fractions, but for `length`. A fraction of nothing is 0."""

    chair_s: float  # captions that name an absent object
    chair_i: float  # mentions that are of an absent object
    recall: float  # present objects that are named
    length: float  # words per caption
    repetition: float  # four-word runs that came earlier in the same caption


def chair(
    captions: Sequence[str],
    truth: Sequence[Collection[str]],
    synonyms: str | os.PathLike[str] | None = None,
    drop_repeats: bool = False,
) -> ChairScore:
    """Score captions against the COCO class names that are in each one's image.

    Args:
        synonyms: a file of class names and their synonyms. Default: that of CHAIR's authors.
        drop_repeats: first delete each sentence that repeats an earlier four-word run, as TVAI's
            published figures do. Repetition is still that of the raw captions.
    """
    return ChairScore(**tally(captions, truth, load_vocabulary(synonyms), drop_repeats).scores())


def tally(
    captions: Sequence[str],
    truth: Sequence[Collection[str]],
    vocabulary: Vocabulary,
    drop_repeats: bool = False,
) -> Tally:
    if isinstance(captions, str) or len(captions) != len(truth):
        raise ValueError("captions and truth must be lists of the same length")
    rows = []
    for caption, names in zip(captions, truth, strict=True):
        if unknown := set(names) - vocabulary.names:
            raise ValueError(f"truth has classes that the synonyms lack: {sorted(unknown)}")
        present, runs = set(names), _runs(caption)
        text = _without_repeats(caption) if drop_repeats else caption
        mentions = vocabulary.mentions(text)
        absent = sum(mention not in present for mention in mentions)
        rows.append(
            [
                (absent > 0, 1),
                (absent, len(mentions)),
                (len(present.intersection(mentions)), len(present)),
                (len(words_of(text)), 1),
                (len(runs) - len(set(runs)), len(runs)),
            ]
        )
    fields = [field.name for field in dataclasses.fields(ChairScore)]
    by_score = np.array(rows, dtype=np.int64).reshape(-1, len(fields), 2).swapaxes(0, 1)
    return Tally(dict(zip(fields, by_score, strict=True)))


def _runs(text: str) -> list[tuple[str, ...]]:
    words = words_of(text)
    return [tuple(words[i : i + 4]) for i in range(len(words) - 3)]


def _without_repeats(caption: str) -> str:
    kept: list[str] = []
    seen: set[tuple[str, ...]] = set()
    for sentence in re.split(r"(?<=[.!?])\s+", caption):
        runs = _runs(sentence)
        if seen.isdisjoint(runs):
            kept.append(sentence)
        seen.update(runs)
    return " ".join(kept)
