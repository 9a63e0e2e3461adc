"""Position offsets for the tokens of an image grid."""

from collections.abc import Callable

import torch
from torch import Tensor


def _raster(height: int, width: int) -> Tensor:
    return torch.arange(height * width).view(height, width)


def _from_edge(size: int) -> Tensor:
    index = torch.arange(size)
    return torch.minimum(index, size - 1 - index)


def _manhattan(height: int, width: int) -> Tensor:
    return _from_edge(height)[:, None] + _from_edge(width)


def _concentric(height: int, width: int) -> Tensor:
    return torch.minimum(_from_edge(height)[:, None], _from_edge(width))


def _reverse(offsets: Tensor) -> Tensor:
    return offsets.max() - offsets


def _fold(offsets: Tensor) -> Tensor:
    return torch.minimum(offsets, _reverse(offsets))


SCHEMES: dict[str, Callable[[int, int], Tensor]] = {
    "raster": _raster,
    "manhattan": _manhattan,
    "concentric": _concentric,
    "reverse_raster": lambda height, width: _reverse(_raster(height, width)),
    "reverse_manhattan": lambda height, width: _reverse(_manhattan(height, width)),
    "folded_manhattan": lambda height, width: _fold(_manhattan(height, width)),
}


def grid_positions(height: int, width: int, scheme: str = "manhattan") -> Tensor:
    """Return each grid token's offset from the image's first position, as int64 (height, width).

    `scheme` is "raster", "manhattan", "concentric", "reverse_raster", "reverse_manhattan" or
    "folded_manhattan".
    """
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}; got {scheme!r}")
    for name, size in (("height", height), ("width", width)):
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}")
    return SCHEMES[scheme](height, width)
