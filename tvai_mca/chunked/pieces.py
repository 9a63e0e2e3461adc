"""Cutting a call along batch entries and heads, to bound the size of temporary copies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.chunked.rope import rotate
from tvai_mca.plan import Call


class Piece(NamedTuple):
    """Some batch entries, with some key heads and their query heads."""

    batch: slice
    heads: slice
    kv_heads: slice

    def of_entries(self, x: Tensor) -> Tensor:
        return x if self is WHOLE else x[self.batch]

    def of_queries(self, x: Tensor) -> Tensor:
        return x if self is WHOLE else x[self.batch, self.heads]

    def of_keys(self, x: Tensor) -> Tensor:
        return x if self is WHOLE else x[self.batch, self.kv_heads]

    def of_scores(self, *terms: Tensor | None) -> Sequence[Tensor | None]:
        """The piece's part of tensors whose first two axes broadcast to (B, H)."""
        if self is WHOLE:
            return terms
        parts = (x if x is None or len(x) == 1 else x[self.batch] for x in terms)
        return [x if x is None or x.shape[1] == 1 else x[:, self.heads] for x in parts]


# In a small decode step, slicing costs as much as the arithmetic.
WHOLE = Piece(slice(None), slice(None), slice(None))


def pieces(call: Call, entries: range, limit: int) -> Iterator[Piece]:
    """Cover these batch entries with pieces of at most `limit` key heads in all, or of one."""
    n_all, kv_heads, _, _ = call.k.shape
    if len(entries) == n_all and n_all * kv_heads <= limit:
        yield WHOLE
        return
    group = call.q.shape[1] // kv_heads
    n_entries, n_heads = max(1, limit // kv_heads), max(1, min(limit, kv_heads))
    for entry in entries[::n_entries]:
        batch = slice(entry, min(entry + n_entries, entries.stop))
        for head in range(0, kv_heads, n_heads):
            end = head + n_heads
            yield Piece(batch, slice(head * group, end * group), slice(head, end))


def rotated_inputs(
    call: Call, piece: Piece, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The piece's q, k and v, in `dtype` if it is given, and then with the call's RoPE applied."""
    q, k, v = piece.of_queries(call.q), piece.of_keys(call.k), piece.of_keys(call.v)
    if dtype is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if call.cos is None or call.sin is None:
        return q, k, v
    cos, sin = (t if len(t) == 1 else t[piece.batch] for t in (call.cos, call.sin))
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def laid_out_as(like: Tensor, x: Tensor) -> Tensor:
    """`x` as `torch.empty_like(like)` would hold it, which is what the operator promises."""
    if x.dtype == like.dtype and x.stride() == like.stride():
        return x
    return torch.empty_like(like).copy_(x)
