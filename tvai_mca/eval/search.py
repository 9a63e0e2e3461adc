"""Candidate settings, and the rule that picks one."""

import dataclasses
import itertools
from collections.abc import Mapping

from tvai_mca.eval.coco import draw
from tvai_mca.method.presets import PAPER_LAYERS, scale_layers
from tvai_mca.method.settings import Settings

_ALPHAS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.93)
_BETAS = (0.0, 0.2, 0.35, 0.5, 0.7)
_GAMMAS = (1.0, 1.1, 1.2, 1.4)
# In 32nds of the depth: the paper's text range, its image range, and nearly all layers.
_RANGES = (*PAPER_LAYERS.values(), (2, 32))


def candidates(start: Settings, depth: int, count: int, seed: int) -> list[Settings]:
    """A random sample of the grid, with `start`'s other settings."""
    ranges = [tuple(scale_layers(bounds, depth)) for bounds in _RANGES]
    grid = {
        (alpha, beta, gamma, text if alpha else (), image if beta else ())
        for alpha, beta, gamma, text, image in itertools.product(
            _ALPHAS, _BETAS, _GAMMAS, ranges, ranges
        )
        if alpha or beta
    }
    names = ("alpha", "beta", "gamma", "text_layers", "image_layers")
    sample = sorted(grid, key=lambda point: draw(seed, *point))[:count]
    return [dataclasses.replace(start, **dict(zip(names, point, strict=True))) for point in sample]  # type: ignore[arg-type]


def best(scores: Mapping[str, Mapping[str, float]]) -> str:
    """The arm with the least CHAIRs + CHAIRi that keeps stock's recall and repetition."""
    floor = scores["stock"]
    allowed = [
        arm
        for arm, own in scores.items()
        if own["recall"] >= floor["recall"] and own["repetition"] <= floor["repetition"]
    ]
    return min(allowed, key=lambda arm: scores[arm]["chair_s"] + scores[arm]["chair_i"])
