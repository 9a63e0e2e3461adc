"""POPE: yes-or-no questions about the objects in an image."""

import dataclasses
import re
from collections.abc import Hashable, Sequence

import numpy as np

from tvai_mca.eval.tally import Tally

RULES = ("official", "tvai")


@dataclasses.dataclass(frozen=True)
class PopeScore:
    """Fractions, with "yes" as positive. A fraction of nothing is 0."""

    accuracy: float
    precision: float
    recall: float
    f1: float
    yes_ratio: float
    unclear: float  # answers that say neither yes nor no; both rules count them as yes


def pope(answers: Sequence[str], labels: Sequence[str], rule: str = "official") -> PopeScore:
    """Score answers against "yes" and "no" labels, by the "official" or the "tvai" rule."""
    return PopeScore(**tally(answers, labels, range(len(labels)), rule).scores())


def says_yes(answer: str, rule: str) -> bool:
    """The official rule reads up to the first full stop. TVAI's reads on, and knows more noes."""
    if rule == "official":
        return {"No", "no", "not"}.isdisjoint(answer.split(".")[0].replace(",", "").split())
    words = re.sub("[.,]", "", answer).split()
    return not any(word in ("No", "no", "not", "NO") or word.endswith("n't") for word in words)


def tally(
    answers: Sequence[str], labels: Sequence[str], images: Sequence[Hashable], rule: str
) -> Tally:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")
    if len(answers) != len(labels):
        raise ValueError(f"there are {len(labels)} labels, but {len(answers)} answers")
    if odd := set(labels) - {"yes", "no"}:
        raise ValueError(f'labels must be "yes" or "no"; got {odd.pop()!r}')
    said = np.array([says_yes(answer, rule) for answer in answers], dtype=int)
    true = np.array([label == "yes" for label in labels], dtype=int)
    plain_yes = np.array(
        [bool(re.search(r"\byes\b", a, re.IGNORECASE)) for a in answers], dtype=int
    )
    one, hit = np.ones_like(said), said * true
    by_question = {
        "accuracy": (said == true, one),
        "precision": (hit, said),
        "recall": (hit, true),
        "f1": (2 * hit, said + true),
        "yes_ratio": (said, one),
        "unclear": (said * (1 - plain_yes), one),
    }
    number = {image: n for n, image in enumerate(dict.fromkeys(images))}
    index = np.array([number[image] for image in images], dtype=int)
    return Tally(
        {
            name: np.stack([np.bincount(index, weights=term) for term in terms], axis=1)
            for name, terms in by_question.items()
        }
    )
