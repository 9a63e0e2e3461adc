"""Tile sizes by GPU class, and the compile-time description of a launch. Nothing is tuned here."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.memory import alignment

MAX_SPLITS = 64


class Tiles(NamedTuple):
    """Queries and keys per tile, warps per program, and depth of the load pipeline.

    With `tma`, the forward kernel loads keys and values by tensor descriptor where it can.
    """

    block_m: int
    block_n: int
    warps: int
    stages: int
    tma: bool = False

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
    tma: tl.constexpr
    ptx: tl.constexpr  # whether inline PTX can run


class Gpu(NamedTuple):
    """A kind in `TABLE`, and the number of multiprocessors."""

    kind: str
    processors: int


# 16-bit tiles by "kind kernel head-size", as `python -m benchmarks.tune` writes them.
TABLE_PATH = Path(__file__).with_name("tiles.json")
TABLE = {key: Tiles(**fields) for key, fields in json.loads(TABLE_PATH.read_bytes()).items()}
# Exact float32 products do not run on tensor cores, and small tiles suit them on every card.
_FLOAT32_TILES = (Tiles(32, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(16, 16, 4, 1))
_ROTATE_TILES = (Tiles(64, 0, 4, 1), Tiles(32, 0, 4, 1), Tiles(16, 0, 4, 1))


def gpu_kind(capability: tuple[int, int]) -> str:
    """The class of an NVIDIA card. "sm89" needs 99 KB of shared memory, which all others have."""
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
    allow_tma: bool = False,
) -> tuple[Spec, Tiles]:
    """Describe a launch of `kernel`, given every tensor that it reads or writes in tiles."""
    _, heads, n_queries, dim = q.shape
    group = heads // k.shape[1]
    rotary_dim = 0 if cos is None else cos.shape[2]
    align = alignment(dim, q, k, *others, cos, sin)
    packed = n_queries * group if kernel == "decode" else 0
    kind = gpu(q.device).kind
    return _specify(
        kernel, kind, q.dtype, heads, group, dim, rotary_dim, align, packed > 16, allow_tma
    )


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
    many_rows: bool,
    allow_tma: bool,
) -> tuple[Spec, Tiles]:
    block_d = max(16, triton.next_power_of_2(dim))
    if kernel == "rotate" or dtype == torch.float32:
        choices = _ROTATE_TILES if kernel == "rotate" else _FLOAT32_TILES
        tiles = choices[(block_d > 64) + (block_d > 128)]
    else:
        tiles = TABLE[f"{'sm90' if kind == 'interpreter' else kind} {kernel} {max(64, block_d)}"]
        tiles = tiles._replace(tma=tiles.tma and allow_tma)
    if kernel == "decode":
        tiles = tiles._replace(block_m=32 if many_rows and block_d <= 128 else 16)
        if rotary_dim:  # each stage also holds cos, sin and the keys' other halves
            tiles = tiles._replace(block_n=max(16, tiles.block_n // 2), stages=min(tiles.stages, 2))
    fields = heads, group, dim, rotary_dim, align, tiles.block_m, tiles.block_n, block_d
    has_ptx = kind not in ("amd", "interpreter")
    return Spec(*map(tl.constexpr, (*fields, tiles.stages, tiles.tma, has_ptx))), tiles


def set_tiles(key: str, tiles: Tiles) -> None:
    """Change an entry of `TABLE` in this process."""
    TABLE[key] = tiles
    _specify.cache_clear()
