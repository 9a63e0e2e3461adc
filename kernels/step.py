"""One tile of queries against one tile of keys: the loop body that the kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tvai_mca.kernels.memory import load_tile
from tvai_mca.kernels.rope import load_rotated
from tvai_mca.kernels.score import boost, mask, soft_cap
from tvai_mca.kernels.softmax import dot, update_softmax
from tvai_mca.kernels.tables import key_gains, key_tokens


class Queries(NamedTuple):
    """A tile of queries, their rows of the plan, the scale times log2(e), and the soft cap."""

    tile: Any
    rows: Any
    scale: Any
    cap: Any


class Keys(NamedTuple):
    """One head's keys and values: in the plan's order, or, given `fork`, a tail from that slot."""

    k: Any
    v: Any
    head: Any
    tables: Any
    rotary: Any
    fork: Any


@triton.jit
def load_keys(keys, slots, valid, SPEC: tl.constexpr):
    tokens = key_tokens(keys.tables, slots, valid) if keys.fork is None else slots - keys.fork
    batch = keys.tables.batch
    k = load_rotated(keys.k, batch, keys.head, tokens, valid, keys.rotary, SPEC)
    return k, load_tile(keys.v, batch, keys.head, tokens, valid, SPEC)


@triton.jit
def modify(s, rows, gains, slots, valid):
    """Boost and mask a (rows, keys) tile, as far as this tile needs either."""
    if gains is not None:
        s = boost(s, rows.boosted[:, None], gains[None, :])
    if valid is not None:
        s = mask(s, slots[None, :], rows.start[:, None], rows.stop[:, None])
    return s


@triton.jit
def attend(state, context, slots, valid, BOOST: tl.constexpr, SPEC: tl.constexpr):
    queries, keys = context
    k, v = load_keys(keys, slots, valid, SPEC)
    gains = key_gains(keys.tables, slots, valid) if BOOST else None
    s = soft_cap(dot(queries.tile, tl.trans(k)), queries.cap)
    s = modify(s, queries.rows, gains, slots, valid)
    return update_softmax(state, s, v, queries.scale)
