"""Online softmax in base 2."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Finite, so that a row whose keys so far are all masked gives exp2(-inf) and not NaN.
LOWEST = tl.constexpr(-3.0e38)


class Softmax(NamedTuple):
    """Per row: the largest scaled score, and the sums of weights and weighted values under it."""

    peak: Any
    total: Any
    weighted: Any


@triton.jit
def dot(a, b, acc=None):
    """A matrix product that keeps float32 inputs exact; the default would round them to TF32."""
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def empty_softmax(WIDTH: tl.constexpr, SPEC: tl.constexpr):
    return Softmax(
        tl.full((SPEC.block_m,), LOWEST, tl.float32),
        tl.zeros((SPEC.block_m,), tl.float32),
        tl.zeros((SPEC.block_m, WIDTH), tl.float32),
    )


@triton.jit
def update_softmax(state, s, v, scale):
    """Take in a tile of scores and its values. `scale` includes log2(e)."""
    peak = tl.maximum(state.peak, tl.max(s, axis=1) * scale)
    weights = tl.exp2(s * scale - peak[:, None])
    decay = tl.exp2(state.peak - peak)
    total = state.total * decay + tl.sum(weights, axis=1)
    return Softmax(peak, total, dot(weights.to(v.dtype), v, state.weighted * decay[:, None]))


@triton.jit
def finish_softmax(state, live):
    """The output and log2 of the sum of exponentials. Rows not `live` get 0 and +inf."""
    total = tl.where(live, state.total, 1.0)
    out = tl.where(live[:, None], state.weighted * (1.0 / total)[:, None], 0.0)
    return out, tl.where(live, state.peak + tl.log2(total), float("inf"))
