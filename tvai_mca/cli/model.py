"""From the options to a loaded model and a picture."""

import dataclasses
import importlib.resources
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image

from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.pictures import load_picture
from tvai_mca.hf.settings import Settings, configure


def load(options: Namespace, device: torch.device) -> tuple[Assistant, Settings]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        assistant = Assistant(options.model, options.dtype, device, options.tiles)
    except OSError as error:
        raise OSError(f"cannot load the model {options.model}: {error}") from None
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return assistant, configure(assistant.model, preset=options.preset, **changes)


def picture(path: Path | None) -> Image:
    """The user's, or NASA's public-domain portrait of Eileen Collins that scikit-image ships."""
    if path is None:
        path = Path(str(importlib.resources.files("skimage.data") / "astronaut.png"))
    return load_picture(path)


def summary(settings: Settings) -> str:
    def span(layers: tuple[int, ...]) -> str:
        unbroken = layers and layers == tuple(range(layers[0], layers[-1] + 1))
        return f"{layers[0]}:{layers[-1] + 1}" if unbroken else str(list(layers))

    return (
        f"alpha {settings.alpha:g} in layers {span(settings.text_layers)}, "
        f"beta {settings.beta:g} in layers {span(settings.image_layers)}, "
        f"gamma {settings.gamma:g}, {settings.positions} positions"
    )
