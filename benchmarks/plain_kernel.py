"""Causal flash attention with nothing else in it: the yardstick for our main loop's length."""

import torch
import triton
import triton.language as tl

from tvai_mca.kernels import configs


@triton.jit
def plain_kernel(q, k, v, out, scale, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """Only the tiles below the diagonal, which are all that its main loop sees."""
    rows, dims = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, D)
    q_tile = tl.load(q + rows[:, None] * D + dims)
    peak, total = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32)
    acc = tl.zeros((M, D), tl.float32)
    for first in range(0, tl.program_id(0) * M, N):
        offsets = (first + tl.arange(0, N))[:, None] * D + dims
        s = tl.dot(q_tile, tl.trans(tl.load(k + offsets)))
        new_peak = tl.maximum(peak, tl.max(s, axis=1) * scale)
        weights, decay = tl.exp2(s * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, axis=1), new_peak
        acc = tl.dot(weights.to(q_tile.dtype), tl.load(v + offsets), acc * decay[:, None])
    tl.store(out + rows[:, None] * D + dims, (acc / total[:, None]).to(q_tile.dtype))


def launch_plain(dtype: torch.dtype, dim: int) -> None:
    """Launch it with the tiles of our forward kernel."""
    x = torch.zeros(1, 1, 640, dim, dtype=dtype)
    _, tiles = configs.specify("forward", x, x)
    plain_kernel[(1,)](x, x, x, x, 0.1, dim, tiles.block_m, tiles.block_n, **tiles.options())
