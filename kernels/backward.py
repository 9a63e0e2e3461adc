"""The backward kernels: one for dq, then one for dk and dv.

Each gradient is summed by one program, in a fixed order and without atomics, so the result is
deterministic. Both recompute the weights from the forward pass's log-sum-exp.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.configs import specify
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import load_tile, store_tile, strided
from tvai_mca.kernels.rope import Rotary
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
from tvai_mca.kernels.softmax import dot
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


class KeyTile(NamedTuple):
    """A tile of keys and values, with their slots and gains."""

    k: Any
    v: Any
    slots: Any
    gains: Any


@triton.jit
def _dq_step(dq, context, first, valid, BOOST: tl.constexpr, SPEC: tl.constexpr):
    queries, keys, upstream = context
    slots, k, v = load_keys(keys, first, valid, SPEC)
    raw = soft_cap(dot(queries.tile, tl.trans(k)), queries.cap)
    gains = key_gains(keys.tables, slots, valid) if BOOST else None
    s = modify(raw, queries.rows, gains, slots, valid)
    weights = tl.exp2(s * queries.scale - upstream.lse[:, None])
    ds = weights * (dot(upstream.d_out, tl.trans(v)) - upstream.delta[:, None])
    if gains is not None:
        ds *= boost_slope(raw, queries.rows.boosted[:, None], gains[None, :])
    return dot(through_cap(ds, raw, queries.cap).to(k.dtype), k, dq)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["gains"])
def dq_kernel(
    q, k, v, out, d_out, lse, delta, dq, scale, cap,
    plan, gains, n_queries, n_slots, gains_stride,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Also writes `delta`, for `dkdv_kernel`."""
    batch, head, index = locate_rows(n_queries, SPEC)
    tables = Tables(batch, plan, gains, n_queries, n_slots, gains_stride)
    valid = index < n_queries
    rows = load_rows(tables, index, valid)

    d_out_tile = load_tile(d_out, batch, head, rows.query, valid, SPEC)
    out_tile = load_tile(out, batch, head, rows.query, valid, SPEC)
    row_delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), axis=1)
    tl.store(row_statistic(delta, tables, head, index, SPEC), row_delta, valid)
    row_lse = tl.load(row_statistic(lse, tables, head, index, SPEC), valid, other=float("inf"))

    q_tile = load_tile(q, batch, head, rows.query, valid, SPEC)
    queries = Queries(q_tile, rows, scale * LOG2_E, cap)
    keys = Keys(k, v, head // SPEC.group, tables, Rotary(None, None, 0), None)
    total = tl.zeros((SPEC.block_m, SPEC.block_d), tl.float32)
    context = (queries, keys, Upstream(d_out_tile, row_lse, row_delta))
    total = walk_keys(_dq_step, total, context, tables, rows, SPEC)
    store_tile(dq, batch, head, rows.query, valid, total * scale, SPEC)


@triton.jit
def _dkdv_step(state, context, first, valid, BOOST: tl.constexpr, SPEC: tl.constexpr):
    """Tiles here are (keys, rows), so that neither product needs a transpose in registers."""
    dk, dv = state
    keys, q, upstream, tables, head, scale, cap = context
    index = first + tl.arange(0, SPEC.block_m)
    rows = load_rows(tables, index, valid)
    q_tile = load_tile(q, tables.batch, head, rows.query, valid, SPEC)
    d_out = load_tile(upstream.d_out, tables.batch, head, rows.query, valid, SPEC)
    lse = load_vector(row_statistic(upstream.lse, tables, head, index, SPEC), valid)
    delta = load_vector(row_statistic(upstream.delta, tables, head, index, SPEC), valid)

    raw = soft_cap(dot(keys.k, tl.trans(q_tile)), cap)
    s = raw
    if BOOST:
        s = boost(s, rows.boosted[None, :], keys.gains[:, None])
    if valid is not None:
        s = mask(s, keys.slots[:, None], rows.start[None, :], rows.stop[None, :])
    weights = tl.exp2(s * scale - lse[None, :])
    ds = weights * (dot(keys.v, tl.trans(d_out)) - delta[None, :])
    if BOOST:
        ds *= boost_slope(raw, rows.boosted[None, :], keys.gains[:, None])
    ds = through_cap(ds, raw, cap)
    return dot(ds.to(q_tile.dtype), q_tile, dk), dot(weights.to(d_out.dtype), d_out, dv)


@triton.jit(do_not_specialize=[*SIZES, "n_keys"], do_not_specialize_on_alignment=["gains"])
def dkdv_kernel(
    q, k, v, d_out, lse, delta, dk, dv, scale, cap, n_keys,
    plan, gains, n_queries, n_slots, gains_stride,
    SPEC: tl.constexpr,
):  # fmt: skip
    batch, kv_head, tile = locate(tl.cdiv(n_keys, SPEC.block_n), SPEC.heads // SPEC.group)
    tables = Tables(batch, plan, gains, n_queries, n_slots, gains_stride)
    first = tile * SPEC.block_n
    slots = first + tl.arange(0, SPEC.block_n)
    valid = slots < n_keys
    span = row_span(tables, first, first + SPEC.block_n)

    tokens = key_tokens(tables, slots, valid)
    keys = KeyTile(
        load_tile(k, batch, kv_head, tokens, valid, SPEC),
        load_tile(v, batch, kv_head, tokens, valid, SPEC),
        slots,
        None if gains is None else key_gains(tables, slots, valid),
    )
    zeros = tl.zeros((SPEC.block_n, SPEC.block_d), tl.float32)
    state = (zeros, zeros)
    BOOST: tl.constexpr = gains is not None
    SORTED: tl.constexpr = plan.query_order is not None
    for member in range(SPEC.group):
        head = kv_head * SPEC.group + member
        context = (keys, q, Upstream(d_out, lse, delta), tables, head, scale * LOG2_E, cap)
        state = walk(_dkdv_step, state, context, span, SPEC.block_m, SORTED, False, BOOST, SPEC)
    store_tile(dk, batch, kv_head, tokens, valid, state[0] * scale, SPEC)
    store_tile(dv, batch, kv_head, tokens, valid, state[1], SPEC)


def backward(call: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk and dv for a call without rotary tables."""
    q, k, v = call.q, call.k, call.v
    batch, heads, n_queries, _ = q.shape
    _, kv_heads, n_keys, _ = k.shape
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    if d_out.stride(3) != 1:
        d_out = d_out.contiguous()  # out.sum() hands back a broadcast scalar
    inputs = strided(q), strided(k), strided(v)
    upstream = Upstream(strided(d_out), lse, torch.empty_like(lse))
    score, tables = score_arguments(call), table_arguments(call.plan, call.gains)

    spec, tiles = specify("dq", q, k, v, out, d_out, dq)
    launch(
        dq_kernel, (batch * heads * tiles.count_m(n_queries),), spec, tiles,
        *inputs, strided(out), *upstream, strided(dq), *score, *tables,
    )  # fmt: skip
    spec, tiles = specify("dkdv", q, k, v, d_out, dk, dv)
    launch(
        dkdv_kernel, (batch * kv_heads * tiles.count_n(n_keys),), spec, tiles,
        *inputs, *upstream, strided(dk), strided(dv), *score, n_keys, *tables,
    )  # fmt: skip
    return dq, dk, dv
