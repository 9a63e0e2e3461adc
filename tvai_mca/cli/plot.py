"""The plot of CHAIRi against recall. It needs matplotlib."""

import matplotlib
from matplotlib.figure import Figure

from tvai_mca.cli.tables import Score, Table

_MARKERS = "osD^vP*"


def draw(table: Table, title: str) -> Figure:
    """Bars are the intervals of the change, so one that crosses stock's line shows no effect."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        figure = Figure(figsize=(7.5, 4.5))
        axes = figure.add_axes((0.09, 0.12, 0.64, 0.79))
        for n, (arm, scores) in enumerate(table.scores.items()):
            (x, wide), (y, high) = (_percent(scores[name]) for name in ("recall", "chair_i"))
            colour, marker = f"C{n - 1}" if n else "black", _MARKERS[n % len(_MARKERS)]
            if n == 0:
                axes.axvline(x, color="#bbbbbb", linewidth=0.8, linestyle="--")
                axes.axhline(y, color="#bbbbbb", linewidth=0.8, linestyle="--")
            axes.plot(wide, [y, y], [x, x], high, color=colour, linewidth=1, alpha=0.5)
            axes.plot(x, y, marker, color=colour, markersize=8, label=f" {arm}", zorder=3)
        axes.set(xlabel="recall (%), higher is better", ylabel="CHAIRi (%), lower is better")
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        about = "bars: 95% interval of\nthe change from stock"
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, title=about)
    return figure


def _percent(score: Score) -> tuple[float, list[float]]:
    """A score, and the ends of its bar."""
    bounds = score.interval or (score.change or 0,) * 2
    return 100 * score.value, [100 * (score.value - (score.change or 0) + x) for x in bounds]
