"""Cutting one batch entry's rows into blocks, each with the slots that it can see."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvai_mca.plan import MAX_KEYS, PLANES, in_branch

Kind = Literal["causal", "masked", "dense", "boosted", "shared"]
# The pass in which a fused kernel takes the rows that are not boosted, if one can.
Fused = Literal["forward", "backward", None]
# A block's kind and rows, and the bounds on its slots.
_Cut = tuple[Kind, slice, tuple[int, int]]
_ALL = 0, MAX_KEYS


class Sizes(NamedTuple):
    """How many rows a block has.

    causal: at least this many, or it is cut into masked blocks.
    near, masked: a masked block whose rows see fewer than `_NEAR` slots, and any other.
    """

    causal: int
    near: int
    masked: int
    dense: int


# PyTorch's CPU kernel computes every score that a mask hides, and in a causal square up to 512 too
# many in each row, so small blocks save work. From 192 rows on, its products are a little faster.
# Scores that are written out should stay in its cache.
CPU = Sizes(causal=1536, near=64, masked=192, dense=32)
# A GPU, or a CPU with more threads than a small block can employ, wants fewer and larger calls.
MANY_THREADS = Sizes(causal=1, near=192, masked=192, dense=32)
GPU = Sizes(causal=1, near=192, masked=192, dense=192)
_NEAR = 1024
# The masked blocks that have one shared block between them.
_RUN = 4
# The elements of a plan's masks that are kept from call to call.
_KEPT_MASKS = 2**19


class Block(NamedTuple):
    """Rows and slots of a plan.

    A "causal" block is a square that needs no mask array. "dense" and "boosted" blocks have their
    scores written out. A "shared" block has the slots that several masked blocks all see, and that
    they then leave out. Only the backward pass has those, since it merely sums its blocks' results.
    """

    kind: Kind
    rows: slice
    slots: slice
    start: np.ndarray
    stop: np.ndarray
    fork: int
    kept_mask: Tensor | None = None

    @property
    def written_out(self) -> bool:
        return self.kind in ("dense", "boosted")

    @property
    def mask_size(self) -> int:
        width = self.slots.stop - self.slots.start
        return 0 if self.kind in ("causal", "shared") else len(self.start) * width

    def mask(self, device: torch.device) -> Tensor | None:
        """The additive float32 mask, (rows, slots), or None if the block needs none."""
        if not self.mask_size or self.kept_mask is not None:
            return self.kept_mask
        first, last = self.slots.start, self.slots.stop
        full_start, full_stop = int(self.start.max()), int(self.stop.min())
        if last > self.fork + 1:
            full_stop = max(first, min(full_stop, self.fork))
        if (full_start, full_stop) == (first, last):
            return None
        mask = torch.zeros(len(self.start), last - first, dtype=torch.float32, device=device)
        for low, high in ((first, full_start), (full_stop, last)):
            slots = np.arange(low, high, dtype=self.start.dtype)
            hidden = (slots < self.start[:, None]) | (slots >= self.stop[:, None])
            if high > self.fork:
                hidden |= ~in_branch(slots, self.stop[:, None], self.fork)
            edge = mask[:, low - first : high - first]
            edge.masked_fill_(torch.from_numpy(hidden).to(device), -torch.inf)
        return mask


@functools.lru_cache(maxsize=16)
def blocks(
    rows: bytes, fork: int, boost: bool, fused: Fused, sizes: Sizes, device: torch.device
) -> tuple[Block, ...]:
    """Cover one entry of `Plan.rows`, but for blind rows. A model's layers share the result."""
    start, stop, boosted = np.frombuffer(rows, np.int32).reshape(PLANES, -1)
    found = []
    for kind, own, (low, high) in _cut(start, stop, boost * boosted, fork, fused, sizes):
        first, last = start[own].clip(low, high), stop[own].clip(low, high)
        slots = slice(int(first.min()), int(last.max()))
        found.append(Block(kind, own, slots, first, last, fork))
    return tuple(with_masks(found, _KEPT_MASKS, device))


def with_masks(cut: Iterable[Block], room: int, device: torch.device) -> Iterator[Block]:
    """Build the first masks ahead, up to `room` elements in all."""
    for block in cut:
        room -= block.mask_size
        yield block._replace(kept_mask=block.mask(device)) if room >= 0 else block


def _cut(
    start: np.ndarray, stop: np.ndarray, boosted: np.ndarray, fork: int, fused: Fused, sizes: Sizes
) -> Iterator[_Cut]:
    kinds = (start < stop) * (1 + boosted)  # 0: blind, 1: plain, 2: boosted
    changes = (np.flatnonzero(np.diff(kinds)) + 1).tolist()
    for first, last in itertools.pairwise([0, *changes, len(kinds)]):
        if kinds[first] == 2 or (kinds[first] == 1 and not fused):
            kind: Kind = "boosted" if kinds[first] == 2 else "dense"
            for row in range(first, last, sizes.dense):
                yield kind, slice(row, min(row + sizes.dense, last)), _ALL
        elif kinds[first] == 1:
            steps = start[first] + np.arange(1, last - first + 1)
            on_stairs = (start[first:last] == start[first]) & (stop[first:last] == steps)
            on_stairs &= steps <= fork + 1
            n_causal = int(np.argmin(np.append(on_stairs, False)))
            if n_causal >= max(sizes.causal, min(sizes.masked, last - first)):
                yield "causal", slice(first, first + n_causal), _ALL
                first += n_causal
            unshared = fork if fused == "backward" else 0
            yield from _cut_masked(start, stop, range(first, last), unshared, sizes)


def _cut_masked(
    start: np.ndarray, stop: np.ndarray, rows: range, unshared: int, sizes: Sizes
) -> Iterator[_Cut]:
    """No shared block has a slot from `unshared` on, or any row's last one."""
    while rows:
        near = stop[rows[0]] - start[rows[0]] < _NEAR
        count = sizes.near if near else sizes.masked
        run, rows = rows[: _RUN * count], rows[_RUN * count :]
        whole = slice(run.start, run.stop)
        edge = min(int(stop[whole].min()) - 1, unshared)
        if len(run) > count and np.ptp(start[whole]) == 0 and edge - start[run[0]] >= count:
            yield "shared", whole, (0, edge)
        else:
            edge = 0
        for row in run[::count]:
            yield "masked", slice(row, min(row + count, run.stop)), (edge, MAX_KEYS)
