"""Setting the dial between the first and the last phase's tables, and judging the result."""

from collections.abc import Iterable, Mapping

import numpy as np

from tvai_mca.eval.tally import Tally


def choose_mix(stock: Tally, tried: Mapping[float, Tally], recall: float) -> float:
    """The largest share of the last table that keeps `recall` times stock's recall.

    Recall is noisy, so it is read off a line through all the shares that were tried, and has to
    clear its goal by one standard error.
    """
    shares, tallies = list(tried), list(tried.values())
    low, high = np.mean([tally.intervals(stock)["recall"] for tally in tallies], axis=0)
    goal = recall * stock.scores()["recall"] + (high - low) / 4
    slope, start = np.polyfit(shares, [tally.scores()["recall"] for tally in tallies], 1)
    if slope >= -1e-9:  # the last table costs no recall
        return 1.0
    return round(float(np.clip((goal - start) / slope, 0, 1)), 2)


def objection(parts: Iterable[Mapping[str, Tally]], recall: float) -> str | None:
    """Why stock is better than "tuned", if it is. The first part has captions, the last questions.

    A loss of recall or accuracy counts only if its whole interval shows it.
    """
    captions, *others = parts
    questions = others[-1] if others else captions
    ours, theirs = captions["tuned"].scores(), captions["stock"].scores()
    if ours["chair_s"] + ours["chair_i"] >= theirs["chair_s"] + theirs["chair_i"]:
        return "it invents no fewer objects"
    if (
        captions["tuned"].intervals(captions["stock"])["recall"][1]
        < (recall - 1) * theirs["recall"]
    ):
        return "it loses too much recall"
    if questions["tuned"].intervals(questions["stock"]).get("accuracy", (0, 0))[1] < 0:
        return "it answers questions worse"
    return None
