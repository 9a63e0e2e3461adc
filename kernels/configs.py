"""Tile sizes by GPU class, and the compile-time description of a launch. Nothing is tuned here."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.memory import alignment

MAX_SPLITS = 64


class Tiles(NamedTuple):
    """Queries and keys per tile, warps per program, and depth of the load pipeline."""

    block_m: int
    block_n: int
    warps: int
    stages: int

    def count_m(self, n_queries: int) -> int:
        return -(-n_queries // self.block_m)

    def count_n(self, n_keys: int) -> int:
        return -(-n_keys // self.block_n)


class Spec(NamedTuple):
    """All that a kernel knows at compile time."""

    heads: tl.constexpr
    group: tl.constexpr  # query heads per key head
    dim: tl.constexpr
    rotary_dim: tl.constexpr
    align: tl.constexpr
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_d: tl.constexpr
    stages: tl.constexpr
    ptx: tl.constexpr  # whether inline PTX can run


class Gpu(NamedTuple):
    """A key of `_TILES`, and the number of multiprocessors."""

    kind: str
    processors: int


# 16-bit tiles for head sizes up to 64, 128 and 256.
_TILES = {
    "sm90": {
        "forward": (Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 2)),
        "decode": (Tiles(16, 64, 4, 3), Tiles(16, 64, 4, 3), Tiles(16, 32, 4, 3)),
        "dq": (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 8, 2)),
        "dkdv": (Tiles(64, 128, 8, 3), Tiles(32, 128, 8, 3), Tiles(32, 32, 8, 2)),
    },
    "sm80": {
        "forward": (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 2)),
        "decode": (Tiles(16, 64, 4, 3), Tiles(16, 64, 4, 3), Tiles(16, 32, 4, 3)),
        "dq": (Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 3), Tiles(32, 32, 8, 2)),
        "dkdv": (Tiles(32, 128, 8, 3), Tiles(32, 64, 8, 3), Tiles(32, 32, 8, 2)),
    },
    # 99 KB of shared memory: sm_86, sm_89, sm_120, and any card not named above.
    "sm89": {
        "forward": (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 2)),
        "decode": (Tiles(16, 64, 4, 3), Tiles(16, 64, 4, 3), Tiles(16, 32, 4, 3)),
        "dq": (Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 3), Tiles(32, 32, 8, 2)),
        "dkdv": (Tiles(32, 128, 8, 3), Tiles(32, 64, 8, 3), Tiles(32, 32, 8, 2)),
    },
    "amd": {
        "forward": (Tiles(128, 64, 4, 1), Tiles(128, 64, 4, 1), Tiles(64, 32, 4, 1)),
        "decode": (Tiles(16, 64, 4, 1), Tiles(16, 64, 4, 1), Tiles(16, 32, 4, 1)),
        "dq": (Tiles(64, 64, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 32, 4, 1)),
        "dkdv": (Tiles(32, 64, 4, 1), Tiles(32, 64, 4, 1), Tiles(32, 32, 4, 1)),
    },
}
_TILES["sm100"] = _TILES["sm80"]
_TILES["interpreter"] = _TILES["sm90"]
# Exact float32 products do not run on tensor cores, and small tiles suit them on every card.
_FLOAT32_TILES = (Tiles(32, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(16, 16, 4, 1))
_ROTATE_TILES = (Tiles(64, 0, 4, 1), Tiles(32, 0, 4, 1), Tiles(16, 0, 4, 1))


def gpu_kind(capability: tuple[int, int]) -> str:
    """The class of tiles for an NVIDIA compute capability."""
    return {(8, 0): "sm80", (9, 0): "sm90", (10, 0): "sm100", (10, 3): "sm100"}.get(
        capability, "sm89"
    )


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 4)
    card = torch.cuda.get_device_properties(device)
    kind = "amd" if torch.version.hip else gpu_kind((card.major, card.minor))
    return Gpu(kind, card.multi_processor_count)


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
) -> tuple[Spec, Tiles]:
    """Describe a launch of `kernel`, given every tensor that it reads or writes in tiles."""
    _, heads, n_queries, dim = q.shape
    group = heads // k.shape[1]
    rotary_dim = 0 if cos is None else cos.shape[2]
    align = alignment(dim, q, k, *others, cos, sin)
    packed = n_queries * group if kernel == "decode" else 0
    kind = gpu(q.device).kind
    return _specify(kernel, kind, q.dtype, heads, group, dim, rotary_dim, align, packed)


@functools.cache
def _specify(
    kernel: str,
    kind: str,
    dtype: torch.dtype,
    heads: int,
    group: int,
    dim: int,
    rotary_dim: int,
    align: int,
    packed: int,
) -> tuple[Spec, Tiles]:
    block_d = max(16, triton.next_power_of_2(dim))
    if kernel == "rotate":
        choices = _ROTATE_TILES
    else:
        choices = _FLOAT32_TILES if dtype == torch.float32 else _TILES[kind][kernel]
    tiles = choices[(block_d > 64) + (block_d > 128)]
    if kernel == "decode":
        tiles = tiles._replace(block_m=32 if packed > 16 and block_d <= 128 else 16)
        if rotary_dim:  # each stage also holds cos, sin and the keys' other halves
            tiles = tiles._replace(block_n=max(16, tiles.block_n // 2), stages=min(tiles.stages, 2))
    fields = heads, group, dim, rotary_dim, align, tiles.block_m, tiles.block_n, block_d
    fields += tiles.stages, kind not in ("amd", "interpreter")
    return Spec(*map(tl.constexpr, fields)), tiles
