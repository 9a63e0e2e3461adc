"""Online softmax in base 2. Scores are unscaled, and `scale` includes log2(e)."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Finite, so that a row whose keys so far are all masked gives exp2(-inf) and not NaN.
LOWEST = tl.constexpr(-3.0e38)
# Below this, rounding a scaled score moves its weight by far less than 16 bits resolve.
FUSABLE = tl.constexpr(1024.0)


class Softmax(NamedTuple):
    """Per row: the largest score, and the sums of weights and weighted values under it."""

    peak: Any
    total: Any
    weighted: Any


class Weights(NamedTuple):
    """A tile's weights, and the factor by which the new peak shrinks each row's earlier ones."""

    tile: Any
    decay: Any


@triton.jit
def dot(a, b, acc=None):
    """A matrix product that keeps float32 inputs exact; the default would round them to TF32."""
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def weigh(s, peak, scale):
    """The weight of `s` against that of `peak`: exactly 1 where they are equal, however large."""
    return tl.exp2((s - peak) * scale)


@triton.jit
def empty_softmax(WIDTH: tl.constexpr, SPEC: tl.constexpr):
    return Softmax(
        tl.full((SPEC.block_m,), LOWEST, tl.float32),
        tl.zeros((SPEC.block_m,), tl.float32),
        tl.zeros((SPEC.block_m, WIDTH), tl.float32),
    )


@triton.jit
def update_softmax(state, s, v, scale, HASTY: tl.constexpr):
    """Take in a tile of scores and its values."""
    state, weights = take_scores(state, s, scale, HASTY)
    return take_values(state, weights, v)


@triton.jit
def take_scores(state, s, scale, HASTY: tl.constexpr):
    """Return the new state, whose weighted values still wait for `take_values`, and the `Weights`.

    `weigh` takes two instructions for each score. One fused multiply-add can stand for both, but it
    keeps the rounding error of the scaled peak, which overflows 16 bits when scores are huge. If
    `HASTY`, we take that short cut, and leave a total of NaN in a row that it does not suit.
    """
    peak = tl.maximum(state.peak, tl.max(s, axis=1))
    decay = weigh(state.peak, peak, scale)
    total = state.total * decay
    if HASTY:
        weights = tl.exp2(s * scale - (peak * scale)[:, None])
        total = tl.where(tl.abs(peak * scale) < FUSABLE, total, float("nan"))
    else:
        weights = weigh(s, peak[:, None], scale)
    total += tl.sum(weights, axis=1)
    return Softmax(peak, total, state.weighted), Weights(weights, decay)


@triton.jit
def take_values(state, weights, v):
    weighted = dot(weights.tile.to(v.dtype), v, state.weighted * weights.decay[:, None])
    return Softmax(state.peak, state.total, weighted)


@triton.jit
def gave_up(state):
    """Whether `take_scores` has given up on any row, as 0 or 1."""
    return tl.max((state.total != state.total).to(tl.int32))


@triton.jit
def finish_softmax(state, live):
    """The output. Rows that are not `live` get zeros."""
    return tl.where(live[:, None], state.weighted * (1.0 / _total(state, live))[:, None], 0.0)


@triton.jit
def log_sum_exp(state, live, scale):
    """The score against which `weigh` gives weights that sum to 1; +inf in rows not `live`."""
    return tl.where(live, state.peak + tl.log2(_total(state, live)) / scale, float("inf"))


@triton.jit
def _total(state, live):
    return tl.where(live, state.total, 1.0)
