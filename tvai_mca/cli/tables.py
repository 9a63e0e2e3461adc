"""A table of scores: printed, as Markdown and as JSON."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tvai_mca.eval.records import Record
from tvai_mca.eval.tally import Tally

_TITLES = {"chair_s": "CHAIRs", "chair_i": "CHAIRi", "f1": "F1", "yes_ratio": "yes ratio"}
_SPEED = "tokens/s"
_MOST_BESIDE = 2  # more arms than this have their changes printed below their scores


class Score(NamedTuple):
    """`change` is from the first arm, and `interval` is its 95% interval."""

    value: float
    change: float | None = None
    interval: tuple[float, float] | None = None


class Table(NamedTuple):
    """By arm: its scores by name, and its tokens per second if they were timed."""

    scores: dict[str, dict[str, Score]]
    speeds: Mapping[str, float | None]
    n_images: int

    @classmethod
    def of(
        cls,
        tallies: Mapping[str, Tally],
        rows: Mapping[str, Iterable[Record]] | None = None,
        paired: bool = True,
    ) -> "Table":
        """Only `paired` tallies, which are of the same images, have changes."""
        (_, first), *others = tallies.items()
        scores = {
            arm: {k: Score(x) for k, x in own.scores().items()} for arm, own in tallies.items()
        }
        base = first.scores()
        for arm, tally in others if paired else ():
            for name, bounds in tally.intervals(first).items():
                value = scores[arm][name].value
                # Resamples that all agree, as those of one image do, say nothing of uncertainty.
                interval = None if math.isclose(*bounds) else bounds
                scores[arm][name] = Score(value, value - base[name], interval)
        speeds = {arm: _speed((rows or {}).get(arm, ())) for arm in tallies}
        return cls(scores, speeds if any(speeds.values()) else {}, first.n_images)

    def text(self) -> str:
        """A column for each arm, and one for each change."""
        heading = "change [95% interval]" if self.n_images > 1 else "change"
        titles = ["", *map(_title, self._names), *[_SPEED] * bool(self.speeds)]
        columns, changes = [titles], {}
        for arm, own in self.scores.items():
            columns.append([arm, *(_value(*x, 2) for x in own.items()), *self._speed_cell(arm)])
            if any(cells := [_change(*x, 2) for x in own.items()]):
                changes[arm] = cells
        if len(changes) <= _MOST_BESIDE:
            return _aligned(columns + [[f"{arm} {heading}", *x] for arm, x in changes.items()])
        below = [[heading, *map(_title, self._names)], *([arm, *x] for arm, x in changes.items())]
        return f"{_aligned(columns)}\n\n{_aligned(below)}"

    def markdown(self) -> str:
        """A row for each arm. Under a score stand its change and that change's interval."""
        rows = [["", *map(_title, self._names), *[_SPEED] * bool(self.speeds)]]
        rows.append(["---"] * len(rows[0]))
        for arm, own in self.scores.items():
            cells = (
                "<br>".join(filter(None, (_value(*x, 1), _change(*x, 1)))) for x in own.items()
            )
            rows.append([f"`{arm}`", *(x.replace("-", "−") for x in cells), *self._speed_cell(arm)])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def json(self) -> dict[str, Any]:
        return {
            arm: {name: score._asdict() for name, score in own.items()}
            | {"tokens_per_second": self.speeds.get(arm)}
            for arm, own in self.scores.items()
        }

    @property
    def _names(self) -> list[str]:
        return list(next(iter(self.scores.values())))

    def _speed_cell(self, arm: str) -> list[str]:
        return [f"{self.speeds[arm]:.1f}" if self.speeds[arm] else ""] if self.speeds else []


def _speed(rows: Iterable[Record]) -> float | None:
    """Over the rows that were timed. An answer's first token comes from the prefill."""
    timed = [
        (row["tokens"] - 1, row["seconds"])
        for row in rows
        if isinstance(row.get("tokens"), int) and isinstance(row.get("seconds"), float)
    ]
    tokens, seconds = sum(n for n, _ in timed), sum(own for _, own in timed)
    return tokens / seconds if tokens and seconds else None


def _title(name: str) -> str:
    return f"{_TITLES.get(name, name)} ({'words' if name == 'length' else '%'})"


def _scaled(name: str, value: float) -> float:
    return value if name == "length" else 100 * value


def _value(name: str, score: Score, digits: int) -> str:
    return f"{_scaled(name, score.value):.{digits}f}"


def _change(name: str, score: Score, digits: int) -> str:
    if score.change is None:
        return ""
    numbers = (score.change, *(score.interval or ()))
    change, *bounds = (f"{_scaled(name, x):+.{digits}f}" for x in numbers)
    return f"{change} [{', '.join(bounds)}]" if bounds else change


def _aligned(columns: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in columns]
    lines = (
        "  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for title, *cells in itertools.zip_longest(*columns, fillvalue="")
    )
    return "\n".join(lines)
