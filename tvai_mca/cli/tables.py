"""Printing scores."""

import math
from collections.abc import Mapping

from tvai_mca.eval.tally import Tally

_TITLES = {"chair_s": "CHAIRs", "chair_i": "CHAIRi", "f1": "F1", "yes_ratio": "yes ratio"}


def print_scores(tallies: Mapping[str, Tally], paired: bool = True) -> None:
    """A column for each arm and, if they are of the same images, each later one's change."""
    (_, first), *others = tallies.items()
    scores = {arm: tally.scores() for arm, tally in tallies.items()}
    intervals = {arm: tally.intervals(first) for arm, tally in others if paired}
    heading = "change [95% interval]" if first.n_images > 1 else "change"
    rows = [["", *tallies, *(f"{arm} {heading}" for arm in intervals)]]
    for name, base in first.scores().items():
        unit, scale = ("words", 1) if name == "length" else ("%", 100)
        row = [f"{_TITLES.get(name, name)} ({unit})"]
        row += [f"{scale * own[name]:.2f}" for own in scores.values()]
        for arm, bounds in intervals.items():
            change, low, high = (scale * x for x in (scores[arm][name] - base, *bounds[name]))
            # Resamples that all agree, as those of one image do, say nothing of the uncertainty.
            interval = "" if math.isclose(low, high) else f" [{low:+.2f}, {high:+.2f}]"
            row.append(f"{change:+.2f}{interval}")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for title, *cells in rows:
        print(title.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
