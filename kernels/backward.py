"""The backward kernels: one for dq, then one for dk and dv.

Each gradient is summed by one program, in a fixed order and without atomics, so the result is
deterministic. Both recompute the weights from the forward pass's log-sum-exp.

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
from tvai_mca.kernels.schedule import locate, locate_rows, row_span, walk, walk_keys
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
from tvai_mca.kernels.step import Keys, Queries, load_keys, modify
from tvai_mca.kernels.tables import (
    SIZES,
    Tables,
    key_gains,
    key_tokens,
    load_rows,
    load_vector,
    row_statistic,
    table_arguments,
)
from tvai_mca.plan import Call


class Upstream(NamedTuple):
    """Per row: the output's gradient, the log-sum-exp, and delta = out · d_out."""

    d_out: Any
    lse: Any
    delta: Any


class Rests(NamedTuple):
    """What rounding left out of q and k, or None twice. The side that a loop keeps is a tile."""

    q: Any
    k: Any


class KeyTile(NamedTuple):
    """A tile of keys and values, with their slots and gains."""

    k: Any
    v: Any
    slots: Any
    gains: Any


@triton.jit
def _unrounded(s, a, a_rest, b, b_rest):
    """The scores `s` = a·b, as they would be if a and b had not been rounded."""
    return dot(a_rest, tl.trans(b), dot(a, tl.trans(b_rest), s))


@triton.jit
def _dq_step(dq, context, first, valid, BOOST: tl.constexpr, SPEC: tl.constexpr):
    queries, keys, upstream, rests = context
    slots, k, v = load_keys(keys, first, valid, SPEC)
    side = dot(queries.tile, tl.trans(k))
    raw = soft_cap(side, queries.cap)
    gains = key_gains(keys.tables, slots, valid) if BOOST else None
    s = modify(raw, queries.rows, gains, slots, valid)
    weights = weigh(s, upstream.lse[:, None], queries.scale)
    ds = weights * (dot(upstream.d_out, tl.trans(v)) - upstream.delta[:, None])
    if gains is not None:
        if rests.k is not None:
            tokens = key_tokens(keys.tables, slots, valid)
            rest = load_tile(rests.k, keys.tables.batch, keys.head, tokens, valid, SPEC)
            side = _unrounded(side, queries.tile, rests.q, k, rest)
        ds *= boost_slope(side, queries.rows.boosted[:, None], gains[None, :])
    return dot(through_cap(ds, raw, queries.cap).to(k.dtype), k, dq)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["gains"])
def dq_kernel(
    q, k, v, q_rest, k_rest, out, d_out, lse, delta, dq, scale, cap,
    plan, gains, n_queries, n_slots, gains_stride,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Also writes `delta`, for `dkdv_kernel`."""
    batch, head, index = locate_rows(n_queries, SPEC)
    tables = Tables(batch, plan, gains, n_queries, n_slots, gains_stride)
    valid = index < n_queries
    rows = load_rows(tables, index, valid)
    live = rows.start < rows.stop

    d_out_tile = load_tile(d_out, batch, head, rows.query, live, SPEC)
    out_tile = load_tile(out, batch, head, rows.query, valid, SPEC)
    row_delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), axis=1)
    tl.store(row_statistic(delta, tables, head, index, SPEC), row_delta, valid)
    row_lse = tl.load(row_statistic(lse, tables, head, index, SPEC), valid, other=float("inf"))

    q_tile = load_tile(q, batch, head, rows.query, live, SPEC)
    rest = None if q_rest is None else load_tile(q_rest, batch, head, rows.query, live, SPEC)
    queries = Queries(q_tile, rows, scale * LOG2_E, cap)
    keys = Keys(k, v, head // SPEC.group, tables, Rotary(None, None, 0), None)
    total = tl.zeros((SPEC.block_m, SPEC.block_d), tl.float32)
    context = (queries, keys, Upstream(d_out_tile, row_lse, row_delta), Rests(rest, k_rest))
    total = walk_keys(_dq_step, None, total, context, tables, rows, SPEC)
    store_tile(dq, batch, head, rows.query, valid, total * scale, SPEC)


@triton.jit
def _dkdv_step(state, context, first, valid, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """Tiles here are (keys, rows), so that neither product needs a transpose in registers."""
    dk, dv = state
    keys, q, rests, upstream, tables, head, scale, cap = context
    index = first + tl.arange(0, SPEC.block_m)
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
        s = boost(s, rows.boosted[None, :], keys.gains[:, None])
    if valid is not None:
        s = mask(s, keys.slots[:, None], rows.start[None, :], rows.stop[None, :])
    weights = weigh(s, lse[None, :], scale)
    ds = weights * (dot(keys.v, tl.trans(d_out)) - delta[None, :])
    if BOOST:
        if rests.q is not None:
            rest = load_tile(rests.q, tables.batch, head, rows.query, live, SPEC)
            side = _unrounded(side, keys.k, rests.k, q_tile, rest)
        ds *= boost_slope(side, rows.boosted[None, :], keys.gains[:, None])
    ds = through_cap(ds, raw, cap)
    return dot(ds.to(q_tile.dtype), q_tile, dk), dot(weights.to(d_out.dtype), d_out, dv)


@triton.jit(do_not_specialize=[*SIZES, "n_keys"], do_not_specialize_on_alignment=["gains"])
def dkdv_kernel(
    q, k, v, q_rest, k_rest, d_out, lse, delta, dk, dv, scale, cap, n_keys,
    plan, gains, n_queries, n_slots, gains_stride,
    SPEC: tl.constexpr,
):  # fmt: skip
    batch, kv_head, tile = locate(tl.cdiv(n_keys, SPEC.block_n), SPEC.heads // SPEC.group)
    tables = Tables(batch, plan, gains, n_queries, n_slots, gains_stride)
    first = tile * SPEC.block_n
    slots = first + tl.arange(0, SPEC.block_n)
    valid = slots < n_keys
    span, seen_start, seen_stop = row_span(tables, first, first + SPEC.block_n)
    seen = (seen_start <= slots) & (slots < seen_stop)  # the others may hold anything

    tokens = key_tokens(tables, slots, valid)
    keys = KeyTile(
        load_tile(k, batch, kv_head, tokens, seen, SPEC),
        load_tile(v, batch, kv_head, tokens, seen, SPEC),
        slots,
        None if gains is None else key_gains(tables, slots, valid),
    )
    zeros = tl.zeros((SPEC.block_n, SPEC.block_d), tl.float32)
    state = (zeros, zeros)
    BOOST: tl.constexpr = gains is not None
    SORTED: tl.constexpr = plan.query_order is not None
    rest = None if k_rest is None else load_tile(k_rest, batch, kv_head, tokens, seen, SPEC)
    rests, upstream = Rests(q_rest, rest), Upstream(d_out, lse, delta)
    for member in range(SPEC.group):
        head = kv_head * SPEC.group + member
        context = (keys, q, rests, upstream, tables, head, scale * LOG2_E, cap)
        state = walk(
            _dkdv_step, None, state, context, span, SPEC.block_m, SORTED, False, BOOST, SPEC
        )
    store_tile(dk, batch, kv_head, tokens, valid, state[0] * scale, SPEC)
    store_tile(dv, batch, kv_head, tokens, valid, state[1], SPEC)


def backward(call: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the rotated q, the rotated k, and v."""
    q, k, v, cos, sin = call.q, call.k, call.v, call.cos, call.sin
    batch, heads, n_queries, _ = q.shape
    _, kv_heads, n_keys, _ = k.shape
    q_rest = k_rest = rest_angles = None
    if cos is not None and sin is not None:
        if call.gains is not None and q.element_size() < 4:
            q_rest, k_rest = torch.empty_like(q), torch.empty_like(k)
            rest_angles = cos
        q, k = rotate(q, cos, sin, q_rest), rotate(k, cos, sin, k_rest)
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    if d_out.stride(3) != 1:
        d_out = d_out.contiguous()  # out.sum() hands back a broadcast scalar
    inputs = [strided(x) for x in (q, k, v, q_rest, k_rest)]
    upstream = Upstream(strided(d_out), lse, torch.empty_like(lse))
    score, tables = score_arguments(call), table_arguments(call.plan, call.gains)

    spec, tiles = specify("dq", q, k, v, out, d_out, dq, cos=rest_angles)
    launch(
        dq_kernel, (batch * heads * tiles.count_m(n_queries),), spec, tiles,
        *inputs, strided(out), *upstream, strided(dq), *score, *tables,
    )  # fmt: skip
    spec, tiles = specify("dkdv", q, k, v, d_out, dk, dv, cos=rest_angles)
    launch(
        dkdv_kernel, (batch * kv_heads * tiles.count_n(n_keys),), spec, tiles,
        *inputs, *upstream, strided(dk), strided(dv), *score, n_keys, *tables,
    )  # fmt: skip
    return dq, dk, dv
