"""How kernels address tensors: any strides, 64-bit offsets, head sizes padded to a power of two."""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# One object per value, so that Triton's cache compares them by identity.
constant = functools.cache(tl.constexpr)


class Strided(NamedTuple):
    """A (batch, head, token, dim) tensor as one kernel argument.

    The token stride is a compile-time constant: it belongs to the model and not to the input, and
    it makes a token's 64-bit address one instruction.
    """

    data: Any
    batch: Any
    head: Any
    token: Any
    dim: Any


def strided(tensor: Tensor | None) -> Strided | None:
    if tensor is None:
        return None
    batch, head, token, dim = tensor.stride()
    return Strided(tensor, batch, head, constant(token), dim)


def describable(x: Tensor) -> bool:
    """Whether the tensor memory accelerator (TMA) can address `x`."""
    *outer, inner = x.stride()
    return inner == 1 and all(outer) and math.gcd(x.data_ptr(), *(2 * s for s in outer)) % 16 == 0


def describe(x: Tensor, tokens: int, dims: int) -> TensorDescriptor:
    """A 16-bit tensor as a TMA descriptor of (tokens, dims) tiles, zero past its ends."""
    return TensorDescriptor.from_tensor(x, [1, 1, tokens, dims])


def alignment(dim: int, *tensors: Tensor | None) -> int:
    """The number of elements, up to 8, that divides the offset of every head of `tensors`.

    Triton finds multiples of 16 by itself. Without this hint, a head size such as 72 would be
    loaded one element at a time.
    """
    if dim % 16 == 0:
        return 1
    return math.gcd(8, *(s for t in tensors if t is not None for s in t.stride()[:-2]))


@triton.jit
def pointers(x, batch, head, tokens, dims, SPEC: tl.constexpr):
    """Addresses of a (tokens, dims) tile. `batch` and `head` are scalars, or one per token."""
    first = batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head
    if SPEC.align > 1:
        first = first // SPEC.align * SPEC.align
    first = (first + tl.zeros(tokens.shape, tl.int64))[:, None] + dims.to(tl.int64) * x.dim
    return x.data + first + tokens.to(tl.int64)[:, None] * x.token


@triton.jit
def load_tile(x, batch, head, tokens, valid, SPEC: tl.constexpr):
    """Load whole heads, with zeros in the padding and where not `valid` (None: all are)."""
    dims = tl.arange(0, SPEC.block_d)
    address = pointers(x, batch, head, tokens, dims, SPEC)
    if valid is not None:
        tile = tl.load(address, valid[:, None] & _in_head(dims, SPEC), other=0.0)
    elif SPEC.dim < SPEC.block_d:
        tile = tl.load(address, _in_head(dims, SPEC), other=0.0)
    else:
        tile = tl.load(address)
    return tile


@triton.jit
def load_described(x, batch, head, first, SPEC: tl.constexpr):
    return x.load([batch, head, first, 0]).reshape(SPEC.block_n, SPEC.block_d)


@triton.jit
def store_tile(x, batch, head, tokens, valid, tile, SPEC: tl.constexpr):
    dims = tl.arange(0, SPEC.block_d)
    address = pointers(x, batch, head, tokens, dims, SPEC)
    tl.store(address, tile.to(x.data.dtype.element_ty), valid[:, None] & _in_head(dims, SPEC))


@triton.jit
def _in_head(dims, SPEC: tl.constexpr):
    return (dims < SPEC.dim)[None, :]
