"""Which tokens would name an object, at each place in a caption."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvai_mca.eval.objects import Vocabulary

Run = tuple[int, ...]

# Until captions show otherwise, this many letters of a class's own name stand for it.
_LETTERS = 3


class Names:
    """A name of several tokens is chosen at the token from which the model mostly completes it.

    " gir" does for "giraffe". " fire" may not for "fire hydrant", and then " hyd" does. `observe`
    finds that out from the model's captions.

    tokens: (K,), every token that occurs in a name.
    """

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        self.classes = sorted(vocabulary.names)
        self._whole: dict[Run, str] = {}
        for text, name in vocabulary.spellings().items():
            self._whole |= dict.fromkeys(spell(tokenizer, text), name)
        # Each beginning of a name, with the classes that it can lead to.
        self._leads: dict[Run, set[str]] = collections.defaultdict(set)
        for run, name in self._whole.items():
            for stop in range(1, len(run) + 1):
                self._leads[run[:stop]].add(name)
        own = (run for name in self.classes for run in spell(tokenizer, name))
        starts = (run[:stop] for run in own for stop in range(1, len(run)))
        self._telling = {run for run in starts if len(tokenizer.decode(run).strip()) >= _LETTERS}
        self._longest = max(map(len, self._whole))
        self.tokens = torch.tensor(sorted({token for run in self._whole for token in run}))
        self._column = {token: column for column, token in enumerate(self.tokens.tolist())}
        self.observe([])

    def observe(self, captions: Iterable[Sequence[int]]) -> None:
        """Decide, from these captions alone, which beginnings stand for their names."""
        lead: collections.Counter[Run] = collections.Counter()  # times completed, less times not
        for caption in captions:
            for start in range(len(caption)):
                runs = [tuple(caption[start : start + n]) for n in range(1, self._longest + 1)]
                for n, run in enumerate(runs):
                    if run in self._leads:
                        lead[run] += 1 if any(longer in self._whole for longer in runs[n:]) else -1
        # By what precedes it, each token's classes. It has none if it only finishes a chosen name.
        self._meaning: dict[Run, dict[int, set[str]]] = collections.defaultdict(dict)
        chosen: set[Run] = set()
        for run in sorted(self._leads, key=len):
            if run[:-1] in chosen and self._whole.get(run[:-1], "") in ("", *self._leads[run]):
                meaning = set()
            elif run in self._whole:
                meaning = {self._whole[run]}
            elif lead.get(run, run in self._telling) > 0:
                meaning = self._leads[run]
            else:
                continue
            chosen.add(run)
            self._meaning[run[:-1]][run[-1]] = meaning
        self._tables: dict[Run, Tensor] = {}

    def marks(self, caption: Sequence[int], present: Collection[str]) -> tuple[Tensor, Tensor]:
        """Two boolean (len(caption), K) arrays over `tokens`, for each place in the caption.

        The first marks those that would name a present object for the first time, and the second
        those that would name an absent one.
        """
        there = torch.tensor([name in present for name in self.classes])
        fresh, good, bad = there.clone(), [], []
        for place, token in enumerate(caption):
            before = (
                tuple(caption[start:place]) for start in range(max(0, place - self._longest), place)
            )
            table = self._table(next((run for run in before if run in self._meaning), ()))
            good.append(table[fresh].any(dim=0))
            bad.append(table.any(dim=0) & ~table[there].any(dim=0))
            if token in self._column:
                fresh &= ~table[:, self._column[token]]
        return torch.stack(good), torch.stack(bad)

    def _table(self, before: Run) -> Tensor:
        """Boolean (classes, K): what each token would name after these."""
        if before not in self._tables:
            empty = torch.zeros(len(self.classes), len(self.tokens), dtype=torch.bool)
            self._tables[before] = table = self._table(()).clone() if before else empty
            for token, names in self._meaning[before].items():
                table[:, self._column[token]] = torch.tensor([own in names for own in self.classes])
        return self._tables[before]


def spell(tokenizer: Any, text: str) -> set[Run]:
    """The tokens of a word inside a sentence, and with a capital there and at a line's start."""
    runs = set()
    for before, word in (
        ("a", f" {text}"),
        ("a", f" {text.capitalize()}"),
        ("a\n", text.capitalize()),
    ):
        start, whole = (
            tokenizer.encode(x, add_special_tokens=False) for x in (before, before + word)
        )
        if whole[: len(start)] == start:
            runs.add(tuple(whole[len(start) :]))
    return runs - {()}
