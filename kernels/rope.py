"""Rotary position embedding in transformers' rotate-half form."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.configs import specify
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import Strided, constant, load_tile, pointers, store_tile, strided
from tvai_mca.kernels.schedule import locate


class Rotary(NamedTuple):
    """The cos and sin tables, and the row in them of a tensor's first token."""

    cos: Any
    sin: Any
    first: Any


def table(angles: Tensor | None) -> Strided | None:
    """A (B or 1, Lk, R) table, seen as the same for every head."""
    if angles is None:
        return None
    batch, token, dim = angles.stride()
    return Strided(angles, batch if len(angles) > 1 else 0, 0, constant(token), dim)


@triton.jit
def load_rotated(x, batch, head, tokens, valid, rotary, SPEC: tl.constexpr):
    """`load_tile`, rotated if there are tables."""
    if rotary.cos is None:
        tile = load_tile(x, batch, head, tokens, valid, SPEC)
    else:
        tile = _rotated(x, batch, head, tokens, valid, rotary, SPEC).to(x.data.dtype.element_ty)
    return tile


@triton.jit
def _rotated(x, batch, head, tokens, valid, rotary, SPEC: tl.constexpr):
    """A rotated tile, in float32."""
    HALF: tl.constexpr = SPEC.rotary_dim // 2
    tile = load_tile(x, batch, head, tokens, valid, SPEC).to(tl.float32)
    dims = tl.arange(0, SPEC.block_d)
    turns = valid[:, None] & (dims < SPEC.rotary_dim)[None, :]
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    partner = tl.load(pointers(x, batch, head, tokens, partners, SPEC), turns, other=0.0)
    angles = rotary.first + tokens
    cos = tl.load(pointers(rotary.cos, batch, head, angles, dims, SPEC), turns, other=0.0)
    sin = tl.load(pointers(rotary.sin, batch, head, angles, dims, SPEC), turns, other=0.0)
    sin = tl.where((dims < HALF)[None, :], -sin.to(tl.float32), sin.to(tl.float32))
    turned = tile * cos.to(tl.float32) + partner.to(tl.float32) * sin
    return tl.where((dims < SPEC.rotary_dim)[None, :], turned, tile)


@triton.jit(do_not_specialize=["first", "n_tokens"])
def rotate_kernel(x, out, rest, cos, sin, first, n_tokens, SPEC: tl.constexpr):
    batch, head, tile = locate(tl.cdiv(n_tokens, SPEC.block_m), SPEC.heads)
    tokens = tile * SPEC.block_m + tl.arange(0, SPEC.block_m)
    valid = tokens < n_tokens
    rotated = _rotated(x, batch, head, tokens, valid, Rotary(cos, sin, first), SPEC)
    store_tile(out, batch, head, tokens, valid, rotated, SPEC)
    if rest is not None:
        rounded = rotated.to(out.data.dtype.element_ty).to(tl.float32)
        store_tile(rest, batch, head, tokens, valid, rotated - rounded, SPEC)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, rest: Tensor | None = None) -> Tensor:
    """Rotate (B, H, L, D) by the last L rows of tables of (B or 1, any length, R).

    `rest`, laid out as the result is, receives what rounding the result left out.
    """
    batch, heads, n_tokens, _ = x.shape
    out = torch.empty_like(x)
    spec, tiles = specify("copy", x, x, out, cos=cos, sin=sin)
    launch(
        rotate_kernel, (batch * heads * tiles.count_m(n_tokens),), spec, tiles,
        strided(x), strided(out), strided(rest), table(cos), table(sin),
        cos.shape[1] - n_tokens, n_tokens,
    )  # fmt: skip
    return out
