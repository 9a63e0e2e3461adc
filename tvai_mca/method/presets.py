"""Named settings, and changing a model's settings by name, by file or one by one."""

import dataclasses
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tvai_mca.method.settings import FIELDS, UNSTORED, Settings, from_json

# α, β and γ. First come those of the TVAI paper, by model and task.
STRENGTHS = {
    "llava-1.5/captions": (0.93, 0.5, 1.1),
    "llava-1.5/pope": (0.93, 0.5, 1.2),
    "llava-1.5/mmbench": (0.5, 0.5, 1.1),
    "minigpt-4/captions": (0.8, 0.4, 1.1),
    "minigpt-4/pope": (0.1, 0.1, 1.1),
    "shikra/captions": (0.8, 0.6, 1.2),
    "shikra/pope": (0.8, 0.6, 1.1),
    # The paper's strengths make other models repeat themselves.
    "generic": (0.2, 0.2, 1.1),
    "off": (0.0, 0.0, 1.0),
    # The paper's baselines: each half of its boost alone, and two earlier methods.
    "tai": (0.93, 0.0, 1.0),
    "vai": (0.0, 0.5, 1.0),
    "pai": (0.0, 0.2, 1.1),
    "vcd": (0.0, 0.0, 2.0),
}
# Settings files that `tvai-mca tune` wrote.
LEARNED = {path.stem: path for path in sorted(Path(__file__).with_name("learned").glob("*.json"))}
PRESETS = (*STRENGTHS, *LEARNED)

_PAPER_DEPTH = 32
_PAPER_LAYERS = {"text_layers": (5, 21), "image_layers": (10, 31)}
_OWN_LAYERS = {"pai": {"image_layers": (2, 32)}}
_AGAINST = {"pai": "no_image", "vcd": "noisy_image"}

Preset = str | os.PathLike[str]


class Size(NamedTuple):
    """A language model's layers, and its query heads in each."""

    depth: int
    heads: int


def _scale_layers(bounds: tuple[int, int], depth: int) -> range:
    """A half-open range of the paper's 32 layers, in a model of `depth`."""
    return range(*(round(bound * depth / _PAPER_DEPTH) for bound in bounds))


def read_preset(preset: Preset, depth: int) -> dict[str, Any]:
    """The settings that a name or a settings file gives. Without tables, it removes a model's."""
    if isinstance(preset, str) and preset in STRENGTHS:
        fields: dict[str, Any] = dict(zip(FIELDS, STRENGTHS[preset], strict=False))
        layers = _PAPER_LAYERS | _OWN_LAYERS.get(preset, {})
        fields |= {name: _scale_layers(bounds, depth) for name, bounds in layers.items()}
        fields["against"] = _AGAINST.get(preset, "plain")
    elif (path := Path(LEARNED.get(str(preset), str(preset)))).is_file():
        fields = read_file(path)
    else:
        raise ValueError(f"preset must be a settings file or one of {', '.join(PRESETS)}: {preset}")
    return UNSTORED | fields


def read_file(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    return from_json(stored, str(path))


def changed(
    settings: Settings, size: Size, /, preset: Preset | None = None, **named: Any
) -> Settings:
    """`settings` with a preset's values and then the named ones, for a model of this size."""
    if unknown := sorted(named.keys() - FIELDS.keys()):
        raise TypeError(f"there is no setting {unknown[0]!r}, only preset, {', '.join(FIELDS)}")
    changes = ({} if preset is None else read_preset(preset, size.depth)) | named
    settings = dataclasses.replace(settings, **changes)
    check_tables(settings, size)
    for name in changes.keys() & _PAPER_LAYERS.keys():
        if min(getattr(settings, name), default=0) >= size.depth:
            warnings.warn(f"{name} names none of this model's {size.depth} layers", stacklevel=4)
    return settings


def check_tables(settings: Settings, size: Size) -> None:
    for name, table in settings.tables.items():
        if table.shape[:2] != size:
            raise ValueError(
                f"{name} is a table for {len(table)} layers of {table.shape[1]} heads, and this "
                f"model has {size.depth} layers of {size.heads} heads"
            )
