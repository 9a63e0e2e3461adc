"""Setting the dial between the two phases' tables, and judging the result."""

from collections.abc import Mapping

import numpy as np

from tvai_mca.eval.tally import Tally


def choose_mix(stock: Tally, tried: Mapping[float, Tally], recall: float) -> float:
    """The largest share of the second table that keeps `recall` times stock's recall.

    Recall is noisy, so it is read off a line through all the shares that were tried, and has to
    clear its goal by one standard error.
    """
    shares, tallies = list(tried), list(tried.values())
    low, high = np.mean([tally.intervals(stock)["recall"] for tally in tallies], axis=0)
    goal = recall * stock.scores()["recall"] + (high - low) / 4
    slope, start = np.polyfit(shares, [tally.scores()["recall"] for tally in tallies], 1)
    if slope >= -1e-9:  # the second table costs no recall
        return 1.0
    return round(float(np.clip((goal - start) / slope, 0, 1)), 2)


def is_better(tuned: Tally, stock: Tally) -> bool:
    ours, theirs = tuned.scores(), stock.scores()
    return ours["chair_s"] + ours["chair_i"] < theirs["chair_s"] + theirs["chair_i"]
