"""The forward kernel's loop for sm_90, whose matrix products can run while the threads go on.

A turn takes one tile's scores and the values of the tile before. The values' product then needs
nothing from this turn's softmax, so the two run side by side:

    tensor cores   | q·k₁ |   | p₀·v₀      | q·k₂ |   | p₁·v₁      |
    threads        |      | × | softmax p₁ |      | × | softmax p₂ |      ×: the sums decay

All the tiles share one loop, so its pipeline of loads fills once, and a branch skips the mask.
"""

import triton
import triton.language as tl

from tvai_mca.kernels.schedule import Span, Tile, lookups, stages, uniform, walk_keys
from tvai_mca.kernels.score import soft_cap
from tvai_mca.kernels.softmax import FUSABLE, Softmax, Weights, dot, take_scores, take_values
from tvai_mca.kernels.step import attend, load_keys, modify


@triton.jit
def walk_late(start, context, span, tables, rows, SPEC: tl.constexpr):
    """As `walk_keys` over `attend`. What the quick loop cannot finish, a careful one does anew."""
    # A row keeps its first peak while its tiles are all masked, so that must suit a hasty softmax.
    floor = -0.5 * FUSABLE / context[0].scale
    state = Softmax(tl.maximum(start.peak, floor), start.total, start.weighted)
    state = walk_keys(_walk_quickly, state, context, span, tables, rows, SPEC)
    finished = (rows.start >= rows.stop) | ((state.peak > floor) & (state.total > 0))
    if uniform(tl.min(finished.to(tl.int32)), SPEC) == 0:
        state = _walk_carefully(start, context, span, tables, SPEC)
    return state


@triton.jit
def _walk_quickly(
    state, context, span, INDIRECT: tl.constexpr, BOOST: tl.constexpr, SPEC: tl.constexpr
):
    """Its softmax is hasty, and it passes over a span that is shorter than a tile.

    The last tile is moved back into the span, so that no load needs a mask. One more turn, whose
    scores are all masked, takes its values.
    """
    N: tl.constexpr = SPEC.block_n
    span = Span(*[uniform(end, SPEC) for end in span])
    length = span.stop - span.start
    n_turns = uniform(tl.where(length >= N, tl.cdiv(length, N) + 1, 0), SPEC)
    weights = Weights(tl.zeros((SPEC.block_m, N), tl.float32), state.total)
    if n_turns > 0:  # as in `walk`
        for turn in tl.range(n_turns, num_stages=stages(INDIRECT, SPEC.stages)):
            first = span.start + turn * N
            edge = (first < span.full_start) | (first + N > span.full_stop)
            tile = Tile(tl.minimum(first, span.stop - N), None, edge, first)
            back = tl.minimum(tl.maximum(first - N, span.start), span.stop - N)
            previous = Tile(back, None, False, None)
            state, weights = _turn(state, weights, context, tile, previous, BOOST, SPEC)
    return state


@triton.jit
def _turn(state, weights, context, tile, previous, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """The mask's branch also keeps the assembler from moving the softmax before the product."""
    queries, keys = context
    k, v = load_keys(keys, tile, SPEC)[0], load_keys(keys, previous, SPEC)[1]
    s = dot(queries.tile, tl.trans(k))
    state = take_values(state, weights, v)
    s = modify(soft_cap(s, queries.cap), queries, keys.tables, tile, BOOST, SPEC)
    return take_scores(state, s, queries.scale, True)


@triton.jit
def _walk_carefully(state, context, span, tables, SPEC: tl.constexpr):
    N: tl.constexpr = SPEC.block_n
    BOOST: tl.constexpr = tables.gains is not None
    INDIRECT: tl.constexpr = lookups(
        tables.plan.key_order is not None, tables.pages is not None, BOOST
    )
    if span.start < span.stop:
        for first in tl.range(span.start, span.stop, N, num_stages=stages(INDIRECT, SPEC.stages)):
            tile = Tile(first, first + tl.arange(0, N) < span.stop, True, None)
            state = attend(state, context, tile, BOOST, SPEC)
    return state
