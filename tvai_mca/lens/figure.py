"""The lens's figure. It needs matplotlib."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor

from tvai_mca.lens.caption import Caption

_TEXT, _IMAGE, _SINK = "#2b6cb0", "#dd6b20", "#8a8f98"
_MODALITY = LinearSegmentedColormap.from_list("modality", ["#7fb2ea", "#ffffff", "#f6a15c"])
_HEAT = LinearSegmentedColormap.from_list("heat", ["#d6281e00", "#f0501ea0", "#ffe14bd8"])
_BAR: dict[str, Any] = {"location": "bottom", "shrink": 0.3, "aspect": 30}
_COLUMNS = 62  # characters per line of a caption
_MAPS = 4  # per line under a caption


class Photo(NamedTuple):
    """`box` is the left, top, right and bottom of the part that a grid covers."""

    picture: Image
    box: tuple[float, float, float, float] | None

    def show(self, axes: Any, grid: Tensor, **style: Any) -> Any:
        """Lay a grid of values over the picture in grey."""
        assert self.box is not None
        (width, height), (left, top, right, bottom) = self.picture.size, self.box
        small = ImageOps.contain(self.picture.convert("L"), (512, 512))
        axes.imshow(small, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
        shown = axes.imshow(grid.numpy(), extent=(left, right, bottom, top), **style)
        axes.set(xlim=(0, width), ylim=(height, 0))
        return shown


def draw(
    title: str, captions: Mapping[str, Caption], photo: Photo, flows: Mapping[str, Tensor]
) -> Figure:
    """`captions` are the stock model's and TVAI's, by name."""
    words = {name: caption.words() for name, caption in captions.items()}
    lines = {name: _wrap(own) for name, own in words.items()}
    n_lines = max(3, *map(len, lines.values()))
    heights = [3.6, 0.9 + 0.235 * n_lines]
    if map_rows := max(math.ceil(len(own.looks) / _MAPS) for own in captions.values()):
        shape = min(1.5, photo.picture.height / photo.picture.width)
        heights.append(0.65 + map_rows * (0.3 + 1.4 * shape))
    # The model's words are text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        figure = Figure(figsize=(12, sum(heights) + 0.3), layout="constrained")
        figure.suptitle(title, fontsize=10, color="#444444")
        top, middle, *bottom = figure.subfigures(len(heights), 1, False, height_ratios=heights).flat
        ratios, *maps = top.subplots(
            1, 1 + max(1, len(flows)), width_ratios=[1.6] + [1] * max(1, len(flows))
        )
        _draw_ratios(ratios, *captions.values())
        _draw_flows(top, maps, photo, flows)
        shares = [share for own in words.values() for _, share in own] or [0.0]
        colours = ScalarMappable(Normalize(min(shares), max(shares)), _MODALITY)
        panels = middle.subplots(1, 2)
        for axes, (name, own) in zip(panels, lines.items(), strict=True):
            _draw_words(axes, f"Caption, {name}", own, n_lines, colours)
        label = "image's share, VAR / (TAR + VAR)"
        middle.colorbar(colours, ax=panels, label=label, **_BAR)
        if bottom:
            _draw_looks(bottom[0], map_rows, list(captions.values()), photo)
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


def _draw_looks(figure: Any, rows: int, captions: Sequence[Caption], photo: Photo) -> None:
    """A few image tokens draw attention whatever the word, so a map shows what a word adds."""
    widths = [1] * _MAPS + [0.15] + [1] * _MAPS
    panels = figure.subplots(rows, len(widths), squeeze=False, width_ratios=widths)
    for axes in panels.flat:
        axes.set_axis_off()
    for half, caption in zip((panels[:, :_MAPS], panels[:, -_MAPS:]), captions, strict=True):
        for axes, (span, weights) in zip(half.flat, caption.looks, strict=False):
            assert caption.usual is not None
            extra = (weights / weights.sum() - caption.usual / caption.usual.sum()).clamp(min=0)
            style = {"cmap": _HEAT, "vmin": 0, "vmax": 1, "interpolation": "bilinear"}
            shown = photo.show(axes, extra / extra.max().clamp(min=1e-12), **style)
            axes.set_title(caption.text[slice(*span)], family="monospace", fontsize=10)
    label = "where the word looks more than the whole caption does"
    bar = figure.colorbar(shown, ax=panels, label=label, **_BAR)
    bar.set_ticks([0, 1], labels=["no more", "most"])


def _draw_flows(figure: Any, panels: list[Any], photo: Photo, flows: Mapping[str, Tensor]) -> None:
    for axes in panels:
        axes.set_axis_off()
    if not flows:
        panels[0].imshow(photo.picture)
    norm = matplotlib.colors.LogNorm(1 / 4, 4)
    for axes, (scheme, flow) in zip(panels, flows.items(), strict=False):
        shown = photo.show(axes, flow / flow.mean(), cmap="inferno", norm=norm, alpha=0.62)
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
