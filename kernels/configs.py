"""The compile-time description of a launch, from its tensors and its card."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.memory import alignment
from tvai_mca.kernels.tiles import SHIPPED, Tiles, load_tuned

MAX_SPLITS = 64
_FEW = 4


class Spec(NamedTuple):
    """All that a kernel knows at compile time."""

    heads: tl.constexpr
    group: tl.constexpr  # query heads per key head
    dim: tl.constexpr
    rotary_dim: tl.constexpr
    align: tl.constexpr
    page: tl.constexpr  # keys in a page; 0 if the cache has none
    few: tl.constexpr  # segments, if a decode step keeps their gains in registers; else 0
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_d: tl.constexpr
    stages: tl.constexpr
    late: tl.constexpr
    ptx: tl.constexpr  # whether inline PTX can run


class Gpu(NamedTuple):
    """A class of cards, the number of multiprocessors, and the name that tuned tiles go by."""

    kind: str
    processors: int
    name: str = ""

    def key(self, kernel: str, dim: int) -> str:
        """The entry of the tile tables for a kernel and a head size."""
        kind = "sm90" if self.kind == "interpreter" else self.kind
        return f"{kind} {kernel} {max(64, triton.next_power_of_2(dim))}"


_on_trial: dict[str, Tiles] = {}
# Exact float32 products do not run on tensor cores, nor does anything before sm_80. Small tiles
# suit such products on every card.
_FLOAT32_TILES = (Tiles(32, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(16, 16, 4, 1))
_COPY_TILES = (Tiles(64, 0, 4, 1), Tiles(32, 0, 4, 1), Tiles(16, 0, 4, 1))


def gpu_kind(capability: tuple[int, int]) -> str:
    """The class of an NVIDIA card. "sm89" needs 99 KB of shared memory, as later cards have."""
    if capability < (8, 0):
        return "sm75"
    return {(8, 0): "sm80", (9, 0): "sm90", (10, 0): "sm100", (10, 3): "sm100"}.get(
        capability, "sm89"
    )


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 4, "interpreter")
    card = torch.cuda.get_device_properties(device)
    kind = "amd" if torch.version.hip else gpu_kind((card.major, card.minor))
    return Gpu(kind, card.multi_processor_count, card.name)


def count_splits(device: torch.device, programs: int, key_tiles: int) -> int:
    """Splits of the keys that give each multiprocessor two programs, of two tiles or more."""
    return max(1, min(2 * gpu(device).processors // programs, key_tiles // 2, MAX_SPLITS))


def specify(
    kernel: str,
    q: Tensor,
    k: Tensor,
    *others: Tensor | None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    paged: bool = False,
    step_rows: int = 0,
    segments: int = 0,
) -> tuple[Spec, Tiles]:
    """Describe a launch of `kernel`, given every tensor that it reads or writes in tiles.

    The last two are for a decode step: the most rows that a batch entry has, and S.
    """
    _, heads, _, dim = q.shape
    group = heads // k.shape[1]
    rotary_dim = 0 if cos is None else cos.shape[2]
    align = alignment(dim, q, k, *others, cos, sin)
    sizes = heads, group, dim, rotary_dim, align, k.shape[2] * paged, segments * (segments <= _FEW)
    return _specify(kernel, gpu(q.device), q.dtype, *sizes, step_rows * group > 16)


@functools.cache
def _specify(
    kernel: str,
    card: Gpu,
    dtype: torch.dtype,
    heads: int,
    group: int,
    dim: int,
    rotary_dim: int,
    align: int,
    page: int,
    few: int,
    many_rows: bool,
) -> tuple[Spec, Tiles]:
    block_d = max(16, triton.next_power_of_2(dim))
    if kernel == "copy" or dtype == torch.float32 or card.kind == "sm75":
        choices = _COPY_TILES if kernel == "copy" else _FLOAT32_TILES
        tiles = choices[(block_d > 64) + (block_d > 128)]
    else:
        tiles = tiles_of(card, card.key(kernel, dim))
    if kernel == "decode":
        tiles = tiles._replace(block_m=16)
        if many_rows and block_d <= 128:  # no more scores, since each may stage a gain and a bias
            tiles = tiles._replace(block_m=32, block_n=max(16, tiles.block_n // 2))
    # Under RoPE each stage holds more: cos, sin and the keys' other halves, or the backward rests.
    if rotary_dim and kernel in ("decode", "dq", "dkdv"):
        tiles = tiles._replace(block_n=max(16, tiles.block_n // 2), stages=min(tiles.stages, 2))
    fields = heads, group, dim, rotary_dim, align, page, few, tiles.block_m, tiles.block_n, block_d
    has_ptx = card.kind not in ("amd", "interpreter")
    return Spec(*map(tl.constexpr, (*fields, tiles.stages, tiles.late, has_ptx))), tiles


def tiles_of(card: Gpu, key: str) -> Tiles:
    """The tiles that the tuner is trying, or else its winner on this card, or else ours."""
    return _on_trial.get(key) or _tuned(card.name).get(key) or SHIPPED[key]


_tuned = functools.cache(load_tuned)


@contextlib.contextmanager
def trying(key: str, tiles: Tiles) -> Iterator[None]:
    """Use other tiles for one entry, in every thread of this process."""
    _on_trial[key] = tiles
    _specify.cache_clear()
    try:
        yield
    finally:
        del _on_trial[key]
        _specify.cache_clear()
