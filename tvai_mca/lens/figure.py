"""The lens's figure. It needs matplotlib."""

import bisect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

_TEXT, _IMAGE, _SINK = "#2b6cb0", "#dd6b20", "#8a8f98"
_MODALITY = LinearSegmentedColormap.from_list("modality", ["#7fb2ea", "#ffffff", "#f6a15c"])
_COLUMNS = 62  # characters per line of a caption


class Caption(NamedTuple):
    """`ends` is the text's length after each token. The ratios are (tokens, layers)."""

    text: str
    ends: list[int]
    tar: Tensor
    var: Tensor
    sink: Tensor

    def words(self) -> list[tuple[str, float]]:
        """Each word with VAR / (TAR + VAR), from the means over its tokens and the layers."""
        words = []
        for match in re.finditer(r"\S+", self.text):
            first = bisect.bisect_right(self.ends, match.start())
            own = slice(first, bisect.bisect_left(self.ends, match.end()) + 1)
            tar, var = float(self.tar[own].mean()), float(self.var[own].mean())
            words.append((match[0], var / (tar + var) if tar + var else 0.0))
        return words


def draw(
    title: str, stock: Caption, tvai: Caption, picture: Image, flows: Mapping[str, Tensor]
) -> Figure:
    words = {"stock": stock.words(), "TVAI": tvai.words()}
    lines = {name: _wrap(own) for name, own in words.items()}
    n_lines = max(3, *map(len, lines.values()))
    heights = 3.6, 0.9 + 0.235 * n_lines
    # The model's words are text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        figure = Figure(figsize=(12, sum(heights) + 0.3), layout="constrained")
        figure.suptitle(title, fontsize=10, color="#444444")
        top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False).flat
        ratios, *maps = top.subplots(
            1, 1 + max(1, len(flows)), width_ratios=[1.6] + [1] * max(1, len(flows))
        )
        _draw_ratios(ratios, stock, tvai)
        _draw_flows(top, maps, picture, flows)
        shares = [share for own in words.values() for _, share in own] or [0.0]
        colours = ScalarMappable(Normalize(min(shares), max(shares)), _MODALITY)
        panels = bottom.subplots(1, 2)
        for axes, (name, own) in zip(panels, lines.items(), strict=True):
            _draw_words(axes, f"Caption, {name}", own, n_lines, colours)
        label = "image's share, VAR / (TAR + VAR)"
        bottom.colorbar(colours, ax=panels, location="bottom", shrink=0.3, aspect=30, label=label)
    return figure


def _draw_ratios(axes: Any, stock: Caption, tvai: Caption) -> None:
    for field, name, colour in (
        ("tar", "text", _TEXT),
        ("var", "image", _IMAGE),
        ("sink", "sink", _SINK),
    ):
        for caption, arm, style in ((stock, "stock", "--"), (tvai, "TVAI", "-")):
            by_layer = getattr(caption, field).mean(dim=0)
            width = 1.0 if arm == "stock" or field == "sink" else 2.0
            axes.plot(
                by_layer.numpy(), style, color=colour, linewidth=width, label=f"{name}, {arm}"
            )
    axes.set(title="Attention of generated tokens", xlabel="layer", ylabel="weight", ylim=(0, 1))
    axes.legend(ncols=3, frameon=False, fontsize=8, loc="upper center")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_flows(
    figure: Any, panels: list[Any], picture: Image, flows: Mapping[str, Tensor]
) -> None:
    for axes in panels:
        axes.imshow(picture.convert("L") if flows else picture, cmap="gray")
        axes.set_axis_off()
    relative = {scheme: flow / flow.mean() for scheme, flow in flows.items()}
    norm = matplotlib.colors.LogNorm(1 / 4, 4)
    for axes, (scheme, flow) in zip(panels, relative.items(), strict=False):
        extent = (-0.5, picture.width - 0.5, picture.height - 0.5, -0.5)
        shown = axes.imshow(flow.numpy(), cmap="inferno", norm=norm, alpha=0.62, extent=extent)
        axes.set_title(f"Instruction to image, {scheme}")
    if flows:
        bar = figure.colorbar(shown, ax=panels, shrink=0.8, extend="both", label="× mean weight")
        bar.set_ticks([1 / 4, 1 / 2, 1, 2, 4], labels=["¼", "½", "1", "2", "4"])
        bar.minorticks_off()


def _wrap(words: list[tuple[str, float]]) -> list[list[tuple[int, str, float]]]:
    """Lines of (column, word, value)."""
    lines: list[list[tuple[int, str, float]]] = []
    column = _COLUMNS
    for word, value in words:
        if column + len(word) > _COLUMNS:
            lines, column = [*lines, []], 0
        lines[-1].append((column, word, value))
        column += len(word) + 1
    return lines


def _draw_words(
    axes: Any, title: str, lines: list[list[tuple[int, str, float]]], n_lines: int, colours: Any
) -> None:
    axes.set(title=title, xlim=(-0.5, _COLUMNS + 0.5), ylim=(n_lines - 0.5, -0.5))
    axes.set_axis_off()
    for row, line in enumerate(lines):
        for column, word, value in line:
            box = (column - 0.4, len(word) + 0.8), (row - 0.45, 0.9)
            axes.broken_barh([box[0]], box[1], color=colours.to_rgba(value))
            middle = column + len(word) / 2
            axes.text(middle, row, word, family="monospace", ha="center", va="center", clip_on=True)
