"""Which of a picture's tokens form the grid that covers it, and what part of it that is."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tvai_mca.hf.models.families import family_of
from tvai_mca.method.grids import Grid, Run


class Cover(NamedTuple):
    """`box` is the left, top, right and bottom of the grid, in the picture's pixels."""

    start: int
    grid: Grid
    box: tuple[float, float, float, float]

    def lay_out(self, values: Tensor) -> Tensor:
        """From (..., image tokens) to (..., height, width)."""
        return values.narrow(-1, self.start, self.grid.size).unflatten(-1, (self.grid.height, -1))


def cover_of(
    model: Any, processor: Any, inputs: Mapping[str, Any], size: tuple[int, int]
) -> Cover | None:
    """For a prompt with one picture of this width and height. None if the grid is not known."""
    family, (width, height) = family_of(model.config), size
    count = sum(int((inputs["input_ids"] == i).sum()) for i in set(family.token_ids(model.config)))
    if isinstance(family.grids, str):
        if "image_grid_thw" not in inputs:
            return None
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        merged = math.isqrt(rows * columns // count) or 1  # patches along a token's side
        grid = Grid(rows // merged, columns // merged)
        return Cover(0, grid, (0, 0, width, height)) if grid.size == count else None

    grids = family.grids(model.base_model, [Run(count, video=False)], inputs)
    # The whole picture comes first beside a tiled grid with newlines, and last after tiles.
    if any(grid.newline for grid in grids):
        return Cover(0, grids[0], (0, 0, width, height))
    wide, high, own = width, height, processor.image_processor
    if hasattr(own, "pad_to_square") and own.do_pad:
        wide = high = max(size)
    elif getattr(own, "do_center_crop", False):
        wide = high = min(size)
    box = (width - wide) / 2, (height - high) / 2, (width + wide) / 2, (height + high) / 2
    return Cover(count - grids[-1].size, grids[-1], box)
