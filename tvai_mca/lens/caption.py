"""A caption with its attention, word by word."""

import bisect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

Span = tuple[int, int]  # characters, half-open


class Look(NamedTuple):
    """Some words, and the mean weight on each place of the grid while they were written."""

    span: Span
    weights: Tensor


class Caption(NamedTuple):
    """`ends` is the text's length after each token. The ratios are (tokens, layers).

    `usual` is like a look's weights, for the whole caption.
    """

    text: str
    ends: list[int]
    tar: Tensor
    var: Tensor
    sink: Tensor
    looks: tuple[Look, ...] = ()
    usual: Tensor | None = None

    def tokens(self, span: Span) -> range:
        start, stop = span
        return range(bisect.bisect_right(self.ends, start), bisect.bisect_left(self.ends, stop) + 1)

    def share(self, span: Span) -> float:
        """VAR / (TAR + VAR), from the means over the span's tokens and the layers."""
        tar, var = (float(x[self.tokens(span)].mean()) for x in (self.tar, self.var))
        return var / (tar + var) if tar + var else 0.0

    def words(self) -> list[tuple[str, float]]:
        return [(match[0], self.share(match.span())) for match in re.finditer(r"\S+", self.text)]

    def find(self, word: str) -> Span | None:
        """The first use of a word or a phrase, or of its plural."""
        spelled = r"\s+".join(map(re.escape, word.split()))
        match = re.search(rf"(?<![a-z]){spelled}(?:e?s)?(?![a-z])", self.text, re.IGNORECASE)
        return match.span() if match and spelled else None

    def most_visual(self, count: int) -> list[Span]:
        """The words with the largest share of the image, each once, in the caption's order."""
        best: dict[str, Span] = {}
        matches: Iterable[re.Match[str]] = re.finditer(r"\w{3,}", self.text)
        for match in sorted(matches, key=lambda own: -self.share(own.span())):
            best.setdefault(match[0].lower(), match.span())
        return sorted(list(best.values())[:count])

    def to_json(self) -> dict[str, Any]:
        starts = [0, *self.ends[:-1]]
        return {
            "caption": self.text,
            "tokens": [self.text[a:b] for a, b in zip(starts, self.ends, strict=True)],
            **{name: rounded(getattr(self, name)) for name in ("tar", "var", "sink")},
            "words": [{"word": word, "image_share": round(x, 5)} for word, x in self.words()],
            "caption_map": None if self.usual is None else rounded(self.usual),
            "maps": [
                {"word": self.text[slice(*span)], "tokens": [*self.tokens(span)], "map": rounded(x)}
                for span, x in self.looks
            ],
        }


def rounded(values: Tensor) -> list[Any]:
    """Nested lists, to five significant digits."""
    return [rounded(x) if x.ndim else float(f"{x:.5g}") for x in values]
