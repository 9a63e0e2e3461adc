"""The backward kernels: one for dq, one for dk and dv, and one for the gains and biases.

Each gradient is summed by one program, in a fixed order and without atomics, so the result is
deterministic. The first two recompute the weights from the forward pass's log-sum-exp. The second
also leaves each key's share of the tables' gradients, which the third sums by segment.

The boost's slope jumps from 1 − g to 1 + g where a score passes zero. Rounding q and k to 16 bits
after RoPE moves some scores across, so boosted tiles find the side with the `rest` of each: what
that rounding left out.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.configs import specify
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import load_tile, store_tile, strided
from tvai_mca.kernels.rope import Rotary, rotate
from tvai_mca.kernels.schedule import (
    Span,
    Tile,
    key_span,
    locate,
    locate_rows,
    row_span,
    stages,
    uniform,
    walk,
    walk_keys,
)
from tvai_mca.kernels.score import (
    LOG2_E,
    boost,
    boost_slope,
    mask,
    score_arguments,
    soft_cap,
    through_cap,
)
from tvai_mca.kernels.softmax import dot, weigh
from tvai_mca.kernels.step import Keys, Queries, load_keys, modify, tile_slots
from tvai_mca.kernels.tables import (
    SIZES,
    UNALIGNED,
    Tables,
    key_biases,
    key_gains,
    key_labels,
    key_tokens,
    load_rows,
    load_vector,
    row_statistic,
    table_arguments,
)
from tvai_mca.plan import Backward, Call

_SLOTS_AT_ONCE = tl.constexpr(1024)


class Upstream(NamedTuple):
    """Per row: the output's gradient, the log-sum-exp, and delta = out · d_out − d_lse."""

    d_out: Any
    lse: Any
    delta: Any


class Rests(NamedTuple):
    """What rounding left out of q and k, or None twice. The side that a loop keeps is a tile."""

    q: Any
    k: Any


class KeyTile(NamedTuple):
    """A tile of keys and values, with their slots, and one head's gains and biases for them."""

    k: Any
    v: Any
    slots: Any
    gains: Any
    biases: Any


@triton.jit
def _unrounded(s, a, a_rest, b, b_rest):
    """The scores `s` = a·b, as they would be if a and b had not been rounded."""
    return dot(a_rest, tl.trans(b), dot(a, tl.trans(b_rest), s))


@triton.jit
def _dq_step(state, context, tile, BOOST: tl.constexpr, SPEC: tl.constexpr):
    dq, ds_sum = state
    queries, keys, upstream, rests = context
    k, v = load_keys(keys, tile, SPEC)
    side = dot(queries.tile, tl.trans(k))
    raw = soft_cap(side, queries.cap)
    s = modify(raw, queries, keys.tables, tile, BOOST, SPEC)
    weights = weigh(s, upstream.lse[:, None], queries.scale)
    ds = weights * (dot(upstream.d_out, tl.trans(v)) - upstream.delta[:, None])
    if BOOST:
        slots, valid = tile_slots(tile, SPEC), tile.valid
        ds_sum += tl.sum(ds, axis=1)
        if rests.k is not None:
            tokens = key_tokens(keys.tables, slots, valid)
            rest = load_tile(rests.k, keys.tables.batch, keys.head, tokens, valid, SPEC)
            side = _unrounded(side, queries.tile, rests.q, k, rest)
        gains = key_gains(keys.tables, queries.head, key_labels(keys.tables, slots, valid), SPEC)
        ds *= boost_slope(side, queries.rows.boosted[:, None], gains[None, :])
    return dot(through_cap(ds, raw, queries.cap).to(k.dtype), k, dq), ds_sum


@triton.jit
def _walk_dq(state, context, span, INDIRECT: tl.constexpr, BOOST: tl.constexpr, SPEC: tl.constexpr):
    return walk(_dq_step, None, state, context, span, SPEC.block_n, INDIRECT, BOOST, SPEC)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=UNALIGNED)
def dq_kernel(
    q, k, v, q_rest, k_rest, out, d_out, lse, delta, d_lse, dq, d_slots, scale, cap,
    plan, gains, biases, strides, n_queries, n_slots,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Also writes `delta`, for `dkdv_kernel`."""
    batch, head, index, valid = locate_rows(None, None, None, n_queries, SPEC)
    tables = Tables(batch, plan, gains, biases, strides, n_queries, n_slots, None)
    rows = load_rows(tables, index, valid)
    live = rows.start < rows.stop

    d_out_tile = load_tile(d_out, batch, head, rows.query, live, SPEC)
    out_tile = load_tile(out, batch, head, rows.query, valid, SPEC)
    row_delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), axis=1)
    shift = 0.0
    if d_lse is not None:
        shift = load_vector(row_statistic(d_lse, tables, head, index, SPEC), valid)
        row_delta -= shift
    row_lse = tl.load(row_statistic(lse, tables, head, index, SPEC), valid, other=float("inf"))

    q_tile = load_tile(q, batch, head, rows.query, live, SPEC)
    rest = None if q_rest is None else load_tile(q_rest, batch, head, rows.query, live, SPEC)
    queries = Queries(q_tile, head, rows, scale * LOG2_E, cap)
    keys = Keys(k, v, head // SPEC.group, tables, Rotary(None, None, 0), None)
    state = tl.zeros((SPEC.block_m, SPEC.block_d), tl.float32), tl.zeros(index.shape, tl.float32)
    context = (queries, keys, Upstream(d_out_tile, row_lse, row_delta), Rests(rest, k_rest))
    span = key_span(rows.start, rows.stop, rows.fork)
    total, ds_sum = walk_keys(_walk_dq, state, context, span, tables, rows, SPEC)
    store_tile(dq, batch, head, rows.query, valid, total * scale, SPEC)
    if d_slots is not None:
        # A row's ds should sum to d_lse, and misses by what rounding `out` did to delta. A table's
        # gradient is a sum of ds that mostly cancels, so it needs that error taken out.
        row_delta += tl.where(rows.boosted, ds_sum - shift, 0.0)
    tl.store(row_statistic(delta, tables, head, index, SPEC), row_delta, valid)


@triton.jit
def _dkdv_step(state, context, tile, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """Tiles here are (keys, rows), so that neither product needs a transpose in registers."""
    dk, dv, d_gains, d_biases = state
    keys, q, rests, upstream, tables, head, scale, cap = context
    index, valid = tile.first + tl.arange(0, SPEC.block_m), tile.valid
    rows = load_rows(tables, index, valid)
    live = None if valid is None else rows.start < rows.stop
    q_tile = load_tile(q, tables.batch, head, rows.query, live, SPEC)
    d_out = load_tile(upstream.d_out, tables.batch, head, rows.query, live, SPEC)
    lse = load_vector(row_statistic(upstream.lse, tables, head, index, SPEC), valid)
    delta = load_vector(row_statistic(upstream.delta, tables, head, index, SPEC), valid)

    side = dot(keys.k, tl.trans(q_tile))
    raw = soft_cap(side, cap)
    s = raw
    if BOOST:
        s = boost(s, rows.boosted[None, :], keys.gains, keys.biases, scale)
    if tile.edge:
        s = mask(s, keys.slots[:, None], rows.start[None, :], rows.stop[None, :])
    weights = weigh(s, lse[None, :], scale)
    ds = weights * (dot(keys.v, tl.trans(d_out)) - delta[None, :])
    if BOOST:
        boosted_ds = tl.where(rows.boosted[None, :], ds, 0.0)
        d_gains += tl.sum(boosted_ds * tl.abs(raw), axis=1)
        d_biases += tl.sum(boosted_ds, axis=1)
        if rests.q is not None:
            rest = load_tile(rests.q, tables.batch, head, rows.query, live, SPEC)
            side = _unrounded(side, keys.k, rests.k, q_tile, rest)
        ds *= boost_slope(side, rows.boosted[None, :], keys.gains)
    ds = through_cap(ds, raw, cap)
    dk, dv = dot(ds.to(q_tile.dtype), q_tile, dk), dot(weights.to(d_out.dtype), d_out, dv)
    return dk, dv, d_gains, d_biases


@triton.jit(do_not_specialize=[*SIZES, "n_keys"], do_not_specialize_on_alignment=UNALIGNED)
def dkdv_kernel(
    q, k, v, q_rest, k_rest, d_out, lse, delta, dk, dv, d_slots, scale, cap, n_keys,
    plan, gains, biases, strides, n_queries, n_slots,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Also fills `d_slots`, (B, H, 2, Lk), with the gradient of each slot's gain and bias."""
    batch, kv_head, tile = locate(tl.cdiv(n_keys, SPEC.block_n), SPEC.heads // SPEC.group)
    tables = Tables(batch, plan, gains, biases, strides, n_queries, n_slots, None)
    first = tile * SPEC.block_n
    slots = first + tl.arange(0, SPEC.block_n)
    valid = slots < n_keys
    span, first_boosted, seen_start, seen_stop = row_span(tables, first, first + SPEC.block_n)
    seen = (seen_start <= slots) & (slots < seen_stop)  # the others may hold anything
    # The tiles before the one with the first boosted row are plain.
    turn = tl.minimum(first_boosted - (first_boosted - span.start) % SPEC.block_m, span.stop)
    plain = Span(span.start, turn, span.full_start, tl.minimum(span.full_stop, turn))

    tokens = key_tokens(tables, slots, valid)
    k_tile = load_tile(k, batch, kv_head, tokens, seen, SPEC)
    v_tile = load_tile(v, batch, kv_head, tokens, seen, SPEC)
    rest = None if k_rest is None else load_tile(k_rest, batch, kv_head, tokens, seen, SPEC)
    rests, upstream = Rests(q_rest, rest), Upstream(d_out, lse, delta)
    dk_tile = tl.zeros((SPEC.block_n, SPEC.block_d), tl.float32)
    dv_tile, zeros = dk_tile, tl.zeros((SPEC.block_n,), tl.float32)
    SORTED: tl.constexpr = plan.query_order is not None
    for member in range(SPEC.group):
        head = kv_head * SPEC.group + member
        keys = KeyTile(k_tile, v_tile, slots, None, None)
        context = (keys, q, rests, upstream, tables, head, scale * LOG2_E, cap)
        state = dk_tile, dv_tile, zeros, zeros
        state = walk(_dkdv_step, None, state, context, plain, SPEC.block_m, SORTED, False, SPEC)
        if gains is not None:
            state = _walk_boosted(state, context, turn, span.stop, valid, SORTED, SPEC)
        dk_tile, dv_tile, d_gains, d_biases = state
        if d_slots is not None:
            address = d_slots + (batch.to(tl.int64) * SPEC.heads + head) * 2 * n_keys + slots
            tl.store(address, d_gains * scale, valid)
            tl.store(address + n_keys, d_biases, valid)
    store_tile(dk, batch, kv_head, tokens, valid, dk_tile * scale, SPEC)
    store_tile(dv, batch, kv_head, tokens, valid, dv_tile, SPEC)


@triton.jit
def _walk_boosted(state, context, start, stop, valid, SORTED: tl.constexpr, SPEC: tl.constexpr):
    """Take in rows [start, stop), masked and with this head's boost."""
    keys, q, rests, upstream, tables, head, scale, cap = context
    labels = key_labels(tables, keys.slots, valid)
    gains = key_gains(tables, head, labels, SPEC)[:, None]
    biases = None if tables.biases is None else key_biases(tables, head, labels, SPEC)[:, None]
    own_keys = KeyTile(keys.k, keys.v, keys.slots, gains, biases)
    own = (own_keys, q, rests, upstream, tables, head, scale, cap)
    n_tiles = uniform(tl.cdiv(stop - start, SPEC.block_m), SPEC)
    for i in tl.range(n_tiles, num_stages=stages(SORTED, SPEC.stages)):
        first = start + i * SPEC.block_m
        tile = Tile(first, first + tl.arange(0, SPEC.block_m) < stop, True, None)
        state = _dkdv_step(state, own, tile, True, SPEC)
    return state


@triton.jit(do_not_specialize=["n_segments", "n_keys", "n_slots"])
def segment_kernel(d_tables, d_slots, labels, n_segments, n_keys, n_slots, SPEC: tl.constexpr):
    """One program for each entry of `d_tables`, (B, H, 2, S)."""
    program = tl.program_id(0)
    line, label = (program // n_segments).to(tl.int64), program % n_segments + 1
    own_labels = labels + line // (2 * SPEC.heads) * n_slots
    total = tl.zeros((_SLOTS_AT_ONCE,), tl.float32)
    for first in range(0, n_keys, _SLOTS_AT_ONCE):
        slots = first + tl.arange(0, _SLOTS_AT_ONCE)
        inside = load_vector(own_labels + slots, slots < n_keys) == label
        total += load_vector(d_slots + line * n_keys + slots, inside)
    tl.store(d_tables + program, tl.sum(total))


def backward(call: Call, given: Backward) -> list[Tensor]:
    q, k, v, cos, sin = call.q, call.k, call.v, call.cos, call.sin
    out, lse, d_out = given.out, given.saved, given.d_out
    batch, heads, n_queries, _ = q.shape
    _, kv_heads, n_keys, _ = k.shape
    q_rest = k_rest = rest_angles = None
    if cos is not None and sin is not None:
        if call.n_segments and q.element_size() < 4:
            q_rest, k_rest = torch.empty_like(q), torch.empty_like(k)
            rest_angles = cos
        q, k = rotate(q, cos, sin, q_rest), rotate(k, cos, sin, k_rest)
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    d_slots = lse.new_empty(batch, heads, 2, n_keys) if given.to_tables else None
    if d_out.stride(3) != 1:
        d_out = d_out.contiguous()  # out.sum() hands back a broadcast scalar
    inputs = [strided(x) for x in (q, k, v, q_rest, k_rest)]
    upstream = Upstream(strided(d_out), lse, torch.empty_like(lse))
    score, tables = score_arguments(call), table_arguments(call)

    spec, tiles = specify("dq", q, k, v, out, d_out, dq, cos=rest_angles)
    launch(
        dq_kernel, (batch * heads * tiles.count_m(n_queries),), spec, tiles,
        *inputs, strided(out), *upstream, given.d_lse, strided(dq), d_slots, *score, *tables,
    )  # fmt: skip
    spec, tiles = specify("dkdv", q, k, v, d_out, dk, dv, cos=rest_angles)
    launch(
        dkdv_kernel, (batch * kv_heads * tiles.count_n(n_keys),), spec, tiles,
        *inputs, *upstream, strided(dk), strided(dv), d_slots, *score, n_keys, *tables,
    )  # fmt: skip
    gradients = [dq, dk, dv] if given.to_inputs else []
    if d_slots is not None and (labels := call.plan.labels) is not None:
        d_tables = lse.new_empty(batch, heads, 2, call.n_segments)
        launch(
            segment_kernel, (d_tables.numel(),), spec, tiles,
            d_tables, d_slots, labels, call.n_segments, n_keys, labels.shape[1],
        )  # fmt: skip
        gradients.append(d_tables)
    return gradients
