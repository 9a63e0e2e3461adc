"""Cutting one batch entry's rows into blocks, each with the slots that it can see."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvai_mca.plan import BOOSTED, START, STOP, in_branch

# From 192 rows on, PyTorch's CPU kernel uses wider matrix products.
_MASKED_ROWS = 192
# Scores that are written out should stay in a CPU's cache. A GPU wants fewer, larger calls.
_CPU_DENSE_ROWS, _GPU_DENSE_ROWS = 32, 192

Kind = Literal["causal", "masked", "dense", "boosted"]


class Block(NamedTuple):
    """Rows and slots of a plan.

    A "causal" block is a square that needs no mask array. "dense" and "boosted" blocks have their
    scores written out.
    """

    kind: Kind
    rows: slice
    slots: slice
    start: np.ndarray
    stop: np.ndarray
    fork: int

    @property
    def written_out(self) -> bool:
        return self.kind in ("dense", "boosted")

    def mask(self, like: Tensor) -> Tensor | None:
        """The additive (rows, slots) mask, or None if the block needs none."""
        first, last = self.slots.start, self.slots.stop
        full_start, full_stop = int(self.start.max()), int(self.stop.min())
        if last > self.fork + 1:
            full_stop = max(first, min(full_stop, self.fork))
        if self.kind == "causal" or (full_start, full_stop) == (first, last):
            return None
        mask = like.new_zeros(len(self.start), last - first)
        for low, high in ((first, full_start), (full_stop, last)):
            slots = np.arange(low, high, dtype=self.start.dtype)
            hidden = (slots < self.start[:, None]) | (slots >= self.stop[:, None])
            if high > self.fork:
                hidden |= ~in_branch(slots, self.stop[:, None], self.fork)
            edge = mask[:, low - first : high - first]
            edge.masked_fill_(torch.from_numpy(hidden).to(like.device), -torch.inf)
        return mask


def blocks(planes: np.ndarray, fork: int, boost: bool, fused: bool, cpu: bool) -> Iterator[Block]:
    """Cover the rows of `planes`, (PLANES, Lq), that see any key.

    `fused` says whether a fused kernel can take the rows that are not boosted.
    """
    start, stop = planes[START], planes[STOP]
    dense_rows = _CPU_DENSE_ROWS if cpu else _GPU_DENSE_ROWS
    kinds = (start < stop) * (1 + boost * planes[BOOSTED])  # 0: blind, 1: plain, 2: boosted

    def block(kind: Kind, first: int, last: int) -> Block:
        rows = slice(first, last)
        slots = slice(int(start[rows].min()), int(stop[rows].max()))
        return Block(kind, rows, slots, start[rows], stop[rows], fork)

    changes = (np.flatnonzero(np.diff(kinds)) + 1).tolist()
    for first, last in itertools.pairwise([0, *changes, len(kinds)]):
        if kinds[first] == 2 or (kinds[first] == 1 and not fused):
            kind: Kind = "boosted" if kinds[first] == 2 else "dense"
            for row in range(first, last, dense_rows):
                yield block(kind, row, min(row + dense_rows, last))
        elif kinds[first] == 1:
            steps = start[first] + np.arange(1, last - first + 1)
            on_stairs = (start[first:last] == start[first]) & (stop[first:last] == steps)
            on_stairs &= steps <= fork + 1
            n_causal = int(np.argmin(np.append(on_stairs, False)))
            if n_causal >= min(_MASKED_ROWS, last - first):
                yield block("causal", first, first + n_causal)
                first += n_causal
            for row in range(first, last, _MASKED_ROWS):
                yield block("masked", row, min(row + _MASKED_ROWS, last))
