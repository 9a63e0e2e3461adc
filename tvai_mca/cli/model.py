"""From the options to a loaded model and a picture."""

import ctypes
import functools
import importlib.resources
import platform
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image

from tvai_mca.eval.assistant import Assistant, default_device
from tvai_mca.eval.pictures import load_picture
from tvai_mca.hf.config import configure
from tvai_mca.method.presets import PRESETS
from tvai_mca.method.settings import FIELDS, Settings


def load(options: Namespace) -> tuple[Assistant, Settings]:
    changes = given_settings(options)
    assistant = open_model(options.model, options.dtype, given_device(options), options.tiles)
    apply = functools.partial(configure, assistant.model)
    return assistant, resolve(apply, options.preset, changes)


def resolve(
    find: Callable[..., Settings], preset: str | None, changes: Mapping[str, Any]
) -> Settings:
    """Call something that takes the keywords of `configure`, and name the preset if it fails."""
    try:
        return find(preset=preset, **changes)
    except (ValueError, RecursionError) as error:
        if preset is None:
            raise
        raise ValueError(f"with the preset {preset}: {error}") from None


def given_device(options: Namespace) -> torch.device:
    if options.device is None:
        return default_device()
    try:
        device = torch.device(options.device)
    except RuntimeError:
        raise ValueError(f"--device {options.device} is no device, such as cpu or cuda:1") from None
    if device.type != "cpu":
        count = torch.accelerator.device_count() * (device.type == default_device().type)
        if (device.index or 0) >= count:
            raise ValueError(f"--device {device}: this machine has {count} of that kind")
    return device


def open_model(name: str, dtype: str, device: torch.device, tiles: bool) -> Assistant:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if device.type == "cpu":
        _reuse_freed_memory()
    try:
        return Assistant(name, dtype, device, tiles)
    except Exception as error:  # a damaged checkpoint raises many kinds, SafetensorError among them
        raise OSError(f"cannot load the model {name}: {error}") from None


def _reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and a run would spend a tenth or more in page faults."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**30)


def given_settings(options: Namespace) -> dict[str, Any]:
    """The settings among the options, checked before a model takes its time to load."""
    check_preset(options.preset, "--preset")
    given = {name: x for name in FIELDS if (x := getattr(options, name, None)) is not None}
    for name, value in given.items():
        try:
            Settings(**{name: value})
        except ValueError as error:
            raise ValueError(f"--{name.replace('_', '-')}: {error}") from None
    return given


def check_preset(preset: str | None, option: str) -> None:
    if preset is not None and preset not in PRESETS and not Path(preset).is_file():
        raise ValueError(f"{option}: {preset!r} is no file, nor one of {', '.join(PRESETS)}")


def picture(path: Path | None) -> Image:
    """The user's, or NASA's public-domain portrait of Eileen Collins that scikit-image ships."""
    if path is None:
        path = Path(str(importlib.resources.files("skimage.data") / "astronaut.png"))
    return load_picture(path)


def summary(settings: Settings) -> str:
    def span(layers: tuple[int, ...]) -> str:
        unbroken = layers and layers == tuple(range(layers[0], layers[-1] + 1))
        return f"{layers[0]}:{layers[-1] + 1}" if unbroken else str(list(layers))

    against = "" if settings.against == "plain" else f" against {settings.against}"
    return "a table for each head, " * bool(settings.tables) + (
        f"alpha {settings.alpha:g} in layers {span(settings.text_layers)}, "
        f"beta {settings.beta:g} in layers {span(settings.image_layers)}, "
        f"gamma {settings.gamma:g}{against}, {settings.positions} positions"
    )
