"""MCA's positions for image tokens that lie in grids."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvai_mca.method.tokens import Tokens
from tvai_mca.positions import grid_positions

_CHUNKS = "Pass whole images, and give prefill_chunk_size a value that does not split one."


class Grid(NamedTuple):
    """Image tokens in raster order. With `newline`, one more token ends each row."""

    height: int
    width: int
    newline: bool = False

    @property
    def size(self) -> int:
        return self.height * (self.width + self.newline)

    def offsets(self, scheme: str) -> Tensor:
        """Each token's position offset. A newline shares that of the patch before it."""
        offsets = grid_positions(self.height, self.width, scheme)
        return (torch.cat([offsets, offsets[:, -1:]], dim=1) if self.newline else offsets).flatten()


class Run(NamedTuple):
    """Adjacent image tokens, or adjacent video tokens."""

    length: int
    video: bool


def with_grids(
    tokens: Tokens,
    video: Tensor,
    grids_of: Callable[[Sequence[Run]], Iterable[Grid]],
    scheme: str,
    copies: int = 1,
) -> Tokens:
    """Give the image tokens their positions. Each row comes `copies` times, as in beam search."""
    # Runs differ in kind from their neighbours: in the next sample, and by text after each row.
    kinds = tokens.image * (2 + video + 2 * tokens.opens.cumsum(dim=1))
    by_row = np.pad(kinds[::copies].numpy(), ((0, 0), (0, 1)))
    flat = by_row.ravel()
    edges = np.flatnonzero(np.diff(flat, prepend=0))
    bounds = [(a, b) for a, b in zip(edges[:-1], edges[1:], strict=True) if flat[a]]  # noqa: RUF007
    if not bounds:
        return tokens
    runs = [Run(int(stop - start), bool(flat[start] % 2)) for start, stop in bounds]
    grids = iter(grids_of(runs))
    offsets_of = functools.cache(lambda grid: grid.offsets(scheme).cpu().numpy())
    advance, offset = np.ones_like(flat), np.zeros_like(flat)
    for (start, stop), run in zip(bounds, runs, strict=True):
        while start < stop:
            grid = next(grids, None)
            if grid is None or start + grid.size > stop:
                raise ValueError(
                    f"MCA needs whole grids, but a run of {run.length} image tokens is not made of "
                    f"this model's. {_CHUNKS}"
                )
            end = start + grid.size
            offset[start:end], advance[start:end] = offsets_of(grid), 0
            advance[end - 1], start = offsets_of(grid).max() + 1, end
    if next(grids, None) is not None:
        raise ValueError(f"MCA found more images than the image tokens hold. {_CHUNKS}")
    both = torch.from_numpy(np.stack([advance, offset])).view(2, *by_row.shape)
    both = both[:, :, :-1].repeat_interleave(copies, dim=1)
    return tokens._replace(advance=both[0], offset=both[1])
