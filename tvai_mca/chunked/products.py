"""Attention's two matrix products, on rows packed as (B × Hkv, group × rows, ·).

k and v are (B, Hkv, L, D), and `keys` is the part of L to read. With few rows, both products are
bound by that reading, and a CPU's BLAS takes two or three times as long as the memory does. Each
then has a form that comes closer.
"""

import functools

import numpy as np
import torch
from torch import Tensor

# With fewer elements to read or more rows, the usual products are as fast.
_MANY_ELEMENTS, _FEW_ROWS = 2**15, 8
# The same limit for the scores: on one thread, and with several or with keys that are in the CPU's
# cache from widening. The BLAS of torch 2.16 needs no help from two rows on.
_SERIAL_ROWS, _FEWEST_ROWS = (1, 1) if torch.__version__ >= "2.16" else (_FEW_ROWS, 2)
# A product adds its terms one after another, so its rounding grows with their number.
_MOST_TERMS = 2**14


def scores(q: Tensor, k: Tensor, keys: slice, scale: float) -> Tensor:
    """scale · q·k, in float32 or wider."""
    few_rows = _SERIAL_ROWS if k.itemsize >= 4 and torch.get_num_threads() == 1 else _FEWEST_ROWS
    k = flat(k, keys)
    heads, _, dim = k.shape
    q = widen(q).reshape(heads, -1, dim)
    unused = _zero(q.dtype, q.device)
    if k.numel() >= _MANY_ELEMENTS and q.shape[1] <= few_rows and k.is_cpu:
        return unused.baddbmm(k, q.mT, beta=0, alpha=scale).mT.contiguous()
    return unused.baddbmm(q, k.mT, beta=0, alpha=scale)


def weighted_sum(weights: Tensor, v: Tensor, keys: slice) -> Tensor:
    """Each row's output, in order. An embedding bag reads 16-bit values without a wider copy."""
    (heads, n_rows, n_keys), dim = weights.shape, v.shape[3]
    if n_keys > _MOST_TERMS:
        runs = weights.split(_MOST_TERMS, 2), flat(v, keys).split(_MOST_TERMS, 1)
        return functools.reduce(Tensor.add_, map(torch.bmm, *runs))
    streams = heads * n_keys * dim >= _MANY_ELEMENTS and n_rows <= _FEW_ROWS and v.is_cpu
    if streams and (bags := _bags(v.shape, v.stride(), n_rows, n_keys)):
        lines, index, offsets = bags
        table = v.as_strided((lines, dim), (dim, 1), v.storage_offset() + keys.start * v.stride(2))
        weights = weights.view(-1) if weights.dtype == v.dtype else weights.view(-1).to(v.dtype)
        return torch.embedding_bag(table, index, offsets, False, 0, False, weights)[0]
    return weights.bmm(flat(v, keys))


def flat(x: Tensor, keys: slice) -> Tensor:
    """These keys as (B × Hkv, keys, D), in float32 or wider."""
    (batch, heads, _, dim), strides = x.shape, x.stride()
    if batch > 1 and strides[0] != heads * strides[1]:
        return widen(x[:, :, keys]).flatten(0, 1)
    offset = x.storage_offset() + keys.start * strides[2]  # one view costs less than two
    return widen(x.as_strided((batch * heads, keys.stop - keys.start, dim), strides[1:], offset))


def widen(x: Tensor) -> Tensor:
    return x.float() if x.itemsize < 4 else x


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


@functools.lru_cache(maxsize=4)
def _bags(
    shape: torch.Size, strides: tuple[int, ...], n_rows: int, n_keys: int
) -> tuple[int, Tensor, Tensor] | None:
    """The length of a table that has each value as a line, and the lines that each row sums."""
    batch, kv_heads, _, dim = shape
    if strides[3] != 1 or any(step % dim for step in strides[:3]):
        return None
    entry, head, key = (step // dim for step in strides[:3])
    firsts = [b * entry + h * head for b in range(batch) for h in range(kv_heads)]
    index = (np.repeat(firsts, n_rows)[:, None] + np.arange(n_keys) * key).ravel()
    offsets = np.arange(0, len(index), n_keys)
    return int(index[-1]) + 1, torch.from_numpy(index), torch.from_numpy(offsets)
