"""One tile of queries against one tile of keys: the loop body that the kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tvai_mca.kernels.memory import load_described, load_tile
from tvai_mca.kernels.rope import load_rotated
from tvai_mca.kernels.score import boost, mask, mask_other_branch, soft_cap
from tvai_mca.kernels.softmax import dot, update_softmax
from tvai_mca.kernels.tables import key_biases, key_gains, key_labels, key_places, key_tokens

LABEL_COLUMNS = tl.constexpr(16)  # the narrowest matrix product


class Queries(NamedTuple):
    """A tile of queries, their head, their rows of the plan, the scale times log2(e), and the cap.

    Where the rows belong to several heads, `head` is a column.
    """

    tile: Any
    head: Any
    rows: Any
    scale: Any
    cap: Any


class Keys(NamedTuple):
    """One head's keys and values. `described` has both again as TMA descriptors, or is None."""

    k: Any
    v: Any
    head: Any
    tables: Any
    rotary: Any
    described: Any


@triton.jit
def tile_slots(tile, SPEC: tl.constexpr):
    return tile.first + tl.arange(0, SPEC.block_n)


@triton.jit
def load_keys(keys, tile, SPEC: tl.constexpr):
    """A tile's keys and values. The compiler drops a load whose result is not used."""
    tables, valid = keys.tables, tile.valid
    # TMA takes no mask, and a weight of zero would not hide a NaN.
    if keys.described is not None and valid is None:
        k = load_described(keys.described[0], tables.batch, keys.head, tile.first, SPEC)
        v = load_described(keys.described[1], tables.batch, keys.head, tile.first, SPEC)
    else:
        tokens = key_tokens(tables, tile_slots(tile, SPEC), valid)
        outer, inner = key_places(tables, tokens, valid, SPEC)
        k = load_rotated(keys.k, outer, keys.head, inner, valid, keys.rotary, SPEC)
        v = load_tile(keys.v, outer, keys.head, inner, valid, SPEC)
    return k, v


@triton.jit
def modify(s, queries, tables, tile, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """Boost and mask a (rows, keys) tile, as far as this tile needs either."""
    rows, slots = queries.rows, tile_slots(tile, SPEC)
    if BOOST:
        labels = key_labels(tables, slots, tile.valid)
        gains = key_gains(tables, queries.head, labels, SPEC)
        biases = None if tables.biases is None else key_biases(tables, queries.head, labels, SPEC)
        s = boost(s, rows.boosted[:, None], gains, biases, queries.scale)
    if tile.edge:
        start = rows.start
        if tile.done is not None:
            start = tl.minimum(tl.maximum(start, tile.done), rows.stop)
        s = mask(s, slots[None, :], start[:, None], rows.stop[:, None])
        if tables.plan.forks is not None:
            s = mask_other_branch(s, slots[None, :], rows.stop[:, None], rows.fork[:, None])
    return s


@triton.jit
def _scores(context, tile, BOOST: tl.constexpr, SPEC: tl.constexpr):
    queries, keys = context
    k, v = load_keys(keys, tile, SPEC)
    s = soft_cap(dot(queries.tile, tl.trans(k)), queries.cap)
    return modify(s, queries, keys.tables, tile, BOOST, SPEC), v


@triton.jit
def attend(state, context, tile, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """It is hasty with 16-bit tiles that are whole, which only the forward kernel has."""
    s, v = _scores(context, tile, BOOST, SPEC)
    HASTY: tl.constexpr = tile.valid is None and v.dtype != tl.float32
    return update_softmax(state, s, v, context[0].scale, HASTY)


@triton.jit
def attend_and_sum(states, context, tile, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """`attend`, beside a second softmax whose values are the keys' labels, one-hot."""
    queries, keys = context
    s, v = _scores(context, tile, BOOST, SPEC)
    labels = key_labels(keys.tables, tile_slots(tile, SPEC), tile.valid)
    one_hot = tl.where(labels[:, None] == tl.arange(0, LABEL_COLUMNS), 1.0, 0.0).to(v.dtype)
    state = update_softmax(states[0], s, v, queries.scale, False)
    return state, update_softmax(states[1], s, one_hot, queries.scale, False)
