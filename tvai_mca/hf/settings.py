"""A model's settings, and their place in its config."""

import dataclasses
import json
import numbers
import operator
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tvai_mca.hf.families import family_of
from tvai_mca.hf.presets import PRESETS, default_preset, preset_settings
from tvai_mca.ops import BACKENDS
from tvai_mca.positions import SCHEMES

NAME = "tvai_triton"
FORMAT = 1

_KEEP: Any = object()
_LARGEST = torch.finfo(torch.float32).max


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked values of the keywords of `configure`."""

    alpha: float
    beta: float
    gamma: float
    text_layers: tuple[int, ...]
    image_layers: tuple[int, ...]
    positions: str = "raster"
    instruction_start: int | None = None
    backend: str | None = None
    cutoff: float = 0.1

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

    @property
    def mca(self) -> bool:
        return self.positions != "raster"

    def gains(self, layer: int) -> tuple[float, float]:
        """α and β in one layer."""
        return self.alpha * (layer in self.text_layers), self.beta * (layer in self.image_layers)

    def to_json(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return {"format": FORMAT} | fields


def configure(
    model: Any,
    *,
    preset: str | os.PathLike[str] | None = None,
    alpha: float = _KEEP,
    beta: float = _KEEP,
    gamma: float = _KEEP,
    text_layers: Iterable[int] = _KEEP,
    image_layers: Iterable[int] = _KEEP,
    positions: str = _KEEP,
    instruction_start: int | None = _KEEP,
    backend: str | None = _KEEP,
    cutoff: float = _KEEP,
) -> Settings:
    """Change the settings that are named, and return them all. `save_pretrained` saves them.

    A call of `generate` that is under way keeps the settings that it began with.

    Args:
        model: a model loaded with `attn_implementation="tvai_triton"`, or a wrapper around one.
        preset: a preset's name, or the path of a settings file. Other keywords override it.
        alpha, beta: the gains on instruction text and on image tokens.
        gamma: the weight of the boosted model against the plain one; 1 turns contrast off.
        text_layers, image_layers: the layers, counted from 0, in which α and β apply.
        positions: a scheme of `grid_positions`. Any but "raster" turns MCA on.
        instruction_start: the first boosted text token, counted among a row's real tokens. None
            finds it from the chat template, or takes 1.
        backend: as in `attention`.
        cutoff: contrast cannot pick a token that the boosted model finds less likely than this
            share of its best one. 0 cuts nothing.
    """
    named = {name: x for name, x in locals().items() if name in _CHECKS and x is not _KEEP}
    config = active_config(model)
    changes = ({} if preset is None else _read_preset(preset, config)) | named
    settings = dataclasses.replace(settings_of(config), **changes)
    depth = config.get_text_config().num_hidden_layers
    for name in ("text_layers", "image_layers"):
        if name in changes and min(getattr(settings, name), default=0) >= depth:
            warnings.warn(f"{name} names none of this model's {depth} layers", stacklevel=2)
    store_settings(config, settings)
    return settings


def active_config(model: Any) -> Any:
    """The config that holds the settings of a model that runs our attention."""
    from tvai_mca.hf.compat import implementation  # which imports transformers

    for module in model.modules():
        if hasattr(module, "tvai_config") and implementation(module.config) == NAME:
            return module.tvai_config
    raise ValueError(
        f"{type(model).__name__} does not run our attention. It needs a Llama-style decoder, and "
        f'attn_implementation="{NAME}" or model.set_attn_implementation("{NAME}").'
    )


def settings_of(config: Any) -> Settings:
    """The stored settings, over the model's preset."""
    stored = getattr(config, "tvai_mca", None)
    fields = {} if stored is None else from_json(stored, "config.tvai_mca")
    return Settings(**preset_settings(default_preset(config), config) | fields)


def store_settings(config: Any, settings: Settings) -> None:
    reason = family_of(config).grids
    if settings.mca and isinstance(reason, str):
        raise ValueError(f'{config.model_type} takes only positions="raster": {reason}')
    config.tvai_mca = settings.to_json()


def from_json(stored: Any, origin: str) -> dict[str, Any]:
    """The keywords of `configure` in stored settings."""
    if not isinstance(stored, Mapping):
        raise ValueError(f"{origin} must hold a JSON object of settings")
    fields = dict(stored)
    if (version := fields.pop("format", FORMAT)) != FORMAT:
        raise ValueError(
            f"{origin} has format {version!r}, and this tvai_mca reads format {FORMAT}. Upgrade it."
        )
    if unknown := fields.keys() - _CHECKS.keys():
        raise ValueError(f"{origin} has unknown settings: {', '.join(sorted(unknown))}")
    return fields


def parse_layers(text: str) -> tuple[int, ...]:
    """Layers and half-open ranges as they are typed in a command: "5:21", "5,7,9" or "0:3,7"."""
    layers: set[int] = set()
    for part in str(text).split(","):
        if not (match := re.fullmatch(r"(\d{1,4})(?::(\d{1,4}))?", part.strip())):
            raise ValueError(f"layers must be given like 5:21 or 5,7,9; got {text!r}")
        start = int(match[1])
        stop = start + 1 if match[2] is None else int(match[2])
        if stop < start:
            raise ValueError(f"the layer range {match[0]} runs backwards")
        layers.update(range(start, stop))
    return tuple(sorted(layers))


def _read_preset(preset: str | os.PathLike[str], config: Any) -> dict[str, Any]:
    if isinstance(preset, str) and preset in PRESETS:
        return preset_settings(preset, config)
    if not Path(preset).is_file():
        raise ValueError(f"preset must be a settings file or one of {', '.join(PRESETS)}: {preset}")
    try:
        stored = json.loads(Path(preset).read_bytes())
    except ValueError as error:
        raise ValueError(f"{preset} is not JSON: {error}") from None
    return from_json(stored, str(preset))


def _number(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) <= _LARGEST):
        raise ValueError(f"{name} must be a finite number that fits float32; got {value!r}")
    return float(value)


def _share(name: str, value: Any) -> float:
    if not 0 <= _number(name, value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1; got {value!r}")
    return float(value)


def _index(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} takes integers from 0; got {value!r}")
    return operator.index(value)


def _layers(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a range or a list of layers; got {value!r}")
    return tuple(sorted({_index(name, layer) for layer in value}))


def _choice(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return value


_CHECKS: dict[str, Any] = {
    "alpha": _number,
    "beta": _number,
    "gamma": _number,
    "text_layers": _layers,
    "image_layers": _layers,
    "positions": lambda name, value: _choice(name, value, tuple(SCHEMES)),
    "instruction_start": lambda name, value: None if value is None else _index(name, value),
    "backend": lambda name, value: _choice(name, value, (None, *BACKENDS)),
    "cutoff": _share,
}
