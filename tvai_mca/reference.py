"""The papers' equations in eager PyTorch, with every n×n array written out.

This is the oracle for the other backends, so it shares no code with them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tvai_mca.layout import Layout


def eager_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    gains: Tensor | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    rows: Tensor | slice = slice(None),
    *,
    biases: Tensor | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Compute these `rows` of `tvai_mca.attention` in the dtype of `q`, and check no argument."""
    batch, _, n_queries, dim = q.shape
    j = torch.arange(k.shape[2], device=q.device)  # sequence index of each key
    i = j[len(j) - n_queries :][rows]  # and of each query
    q, k = rotate(q, rotary)[:, :, rows], rotate(k, rotary)

    # TVAI: a boosted row gives each key the gain and the bias of its segment.
    def of_pairs(table: Tensor | None) -> Tensor | None:
        if table is None or layout.segments is None:
            return None
        inside = (layout.segments[..., :1] <= j) & (j < layout.segments[..., 1:])  # (B, S, Lk)
        table = table[:, None] if table.ndim == 2 else table
        of_key = (inside[:, None] * table.to(q.dtype)[..., None]).sum(dim=2)  # (B, H or 1, Lk)
        first = len(j) - 1 if layout.boost_from is None else layout.boost_from[:, None, None, None]
        return (i[:, None] >= first) * of_key[:, :, None, :]

    # MCA: query i sees key j iff position[j] <= position[i].
    position = j.expand(batch, -1) if layout.positions is None else layout.positions
    visible = position[:, None, None, :] <= position[:, None, i, None]
    if window is not None:
        visible = visible & (position[:, None, i, None] - position[:, None, None, :] < window)
    if layout.key_mask is not None:
        visible = visible & layout.key_mask[:, None, None, :]

    scale = dim**-0.5 if scale is None else scale
    g, b = of_pairs(gains), of_pairs(biases)
    return dense_attention(q, k, v, visible, g, scale, softcap, b, return_lse)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    g: Tensor | None,
    scale: float,
    softcap: float | None = None,
    b: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention under a boolean mask, gains `g` and biases `b` that broadcast to (B, H, Lq, Lk).

    A query that sees no key, and a key that no query sees, count as zeros whatever they hold.
    """
    blind, unseen = ~visible.any(dim=-1, keepdim=True), ~visible.any(dim=-2)[..., None]
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).masked_fill(unseen, 0)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1).masked_fill(unseen, 0)
    s = q.masked_fill(blind, 0) @ k.mT * scale
    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if g is not None:
        s = s + g * s.abs()  # TVAI, equations 7 and 8
    if b is not None:
        s = s + b
    s = s.masked_fill(~visible & ~blind, -torch.inf)
    out = (s.softmax(dim=-1) @ v).masked_fill(blind, 0)
    if not return_lse:
        return out
    lse = s.logsumexp(dim=-1).masked_fill(blind[..., 0], -torch.inf)
    return out, lse.to(torch.promote_types(q.dtype, torch.float32))


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def reference_attention(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Any:
    """`eager_attention` in at least float32, where large float16 scores do not overflow."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    with without_autocast(q):
        result = eager_attention(q.to(dtype), k.to(dtype), v.to(dtype), *arguments, **options)
    return (result[0].to(q.dtype), result[1]) if isinstance(result, tuple) else result.to(q.dtype)


def rotate(x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
    """Apply RoPE, if there is any, to the last tokens of the sequence."""
    if rotary is None:
        return x
    cos, sin = (table[:, None, table.shape[1] - x.shape[2] :].to(x.dtype) for table in rotary)
    half = cos.shape[-1] // 2
    x1, x2, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    rotated = torch.cat([x1, x2], dim=-1) * cos + torch.cat([-x2, x1], dim=-1) * sin
    return torch.cat([rotated, rest], dim=-1)
