"""How each family lays its image tokens out in grids. Only MCA needs to know."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tvai_mca.method.grids import Grid, Run

# Each function below takes the base model, a batch's runs in order, and the call's keywords.
Inputs = Mapping[str, Any]


def whole_runs(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    return [Grid(math.isqrt(run.length), math.isqrt(run.length)) for run in runs]


def patches(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    return _squares(_side(model), runs)


def shuffled_patches(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    return _squares(_side(model) // model.config.scale_factor, runs)


def internvl(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    return _squares(math.isqrt(model.config.image_seq_length), runs)


def gemma3(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    return _squares(math.isqrt(model.config.mm_tokens_per_image), runs)


def llava_next(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    options = {"vision_feature_select_strategy": "full"}
    return [grid for size in _sizes(inputs) for grid in _any_resolution(model, size, options)]


def llava_onevision(model: Any, runs: Sequence[Run], inputs: Inputs) -> list[Grid]:
    """Only an image that is alone in its prompt is tiled. Video frames are pooled by two."""
    side, newline = _side(model), Grid(1, 1)
    counts = inputs.get("batch_num_images")
    sizes = _sizes(inputs) if any(not run.video for run in runs) else []
    alone = [True] * len(sizes) if counts is None else [n == 1 for n in counts for _ in range(n)]
    images = (
        _any_resolution(model, size, {}) if tiled else [Grid(side, side), newline]
        for size, tiled in zip(sizes, alone, strict=True)
    )
    grids: list[Grid] = []
    for run in runs:
        if run.video:
            grids += [*_squares(math.ceil(side / 2), [Run(run.length - 1, True)]), newline]
        else:
            grids += _fill(run.length, images)
    return grids + [grid for unused in images for grid in unused]


def _fill(length: int, images: Iterator[list[Grid]]) -> Iterator[Grid]:
    while length > 0 and (image := next(images, None)):
        length -= sum(grid.size for grid in image)
        yield from image


def _side(model: Any) -> int:
    return model.config.vision_config.image_size // model.config.vision_config.patch_size


def _squares(side: int, runs: Sequence[Run]) -> list[Grid]:
    return [Grid(side, side)] * (sum(run.length for run in runs) // side**2)


def _sizes(inputs: Inputs) -> list[list[int]]:
    if inputs.get("image_sizes") is None:
        raise ValueError("MCA needs `image_sizes` to find the grids of any-resolution images")
    return torch.as_tensor(inputs["image_sizes"]).tolist()


def _any_resolution(model: Any, size: list[int], options: Inputs) -> list[Grid]:
    """The base image and the tiled one, read off the model's own packing of blank features."""
    config, side = model.config, _side(model)
    modeling = sys.modules[model.pack_image_features.__module__]
    n_tiles = modeling.image_size_to_num_patches(
        size, config.image_grid_pinpoints, config.vision_config.image_size
    )
    blank, newline = torch.zeros(n_tiles, side**2, 1, device="cpu"), torch.ones(1, device="cpu")
    packed = model.pack_image_features([blank], [size], image_newline=newline, **options)[0][0]
    height = int(packed.sum())
    return [Grid(side, side), Grid(height, (len(packed) - side**2) // height - 1, newline=True)]
