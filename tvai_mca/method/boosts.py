"""From the settings to what each layer adds to its scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.method.settings import Settings


class Boost(NamedTuple):
    """One layer's g and b for each segment: float32 (3,) or (1, heads, 3). None stands for zero."""

    gains: Tensor | None = None
    biases: Tensor | None = None


def is_boosting(settings: Settings, depth: int) -> bool:
    return bool(settings.tables) or any(map(any, _strengths(settings, depth)))


def layer_boosts(settings: Settings, depth: int, device: torch.device) -> tuple[Boost, ...]:
    strengths = _strengths(settings, depth)
    if not settings.tables:  # layers share tensors, so that a compiled step has few inputs
        tensors = {own: _tensor(own, device) for own in set(strengths) if any(own)}
        return tuple(Boost(tensors.get(own)) for own in strengths)
    shared = _tensor(strengths, device)[:, None, None]  # (layers, 1, 1, 3)
    own = {name: x.to(shared).contiguous()[:, None] for name, x in settings.tables.items()}
    gains = shared + (own["gains"] if "gains" in own else torch.zeros_like(own["biases"]))
    return tuple(map(Boost, gains, own.get("biases", [None] * depth)))


def _strengths(settings: Settings, depth: int) -> list[tuple[float, float, float]]:
    alpha, text = settings.alpha, settings.text_layers
    beta, image = settings.beta, settings.image_layers
    return [(alpha * (layer in text), beta * (layer in image), 0.0) for layer in range(depth)]


def _tensor(values: object, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
