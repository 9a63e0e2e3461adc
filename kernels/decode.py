"""The decode kernels: a few queries, with the keys split across programs.

All the queries of all the heads that share a key head sit in one tile, so each key is read once.
That includes both branches of contrastive decoding. Lengths come from the plan, on the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.configs import MAX_SPLITS, count_splits, specify
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import store_tile, strided
from tvai_mca.kernels.rope import Rotary, load_rotated, table
from tvai_mca.kernels.schedule import key_span, stages
from tvai_mca.kernels.score import LOG2_E, score_arguments
from tvai_mca.kernels.softmax import (
    LOWEST,
    Softmax,
    empty_softmax,
    finish_softmax,
    log_sum_exp,
    weigh,
)
from tvai_mca.kernels.step import LABEL_COLUMNS, Keys, Queries, attend, attend_and_sum
from tvai_mca.kernels.tables import (
    SIZES,
    UNALIGNED,
    Rows,
    Tables,
    load_forks,
    load_rows,
    table_arguments,
)
from tvai_mca.plan import SUMMED_LABELS, Call

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_SUMMED = tl.constexpr(SUMMED_LABELS)
# A partial result is block_d values, the sums by label, peak and total, padded to stay aligned.
_PEAK, _TOTAL, _EXTRA = (tl.constexpr(SUMMED_LABELS + n) for n in (0, 1, 4))


@triton.jit(
    do_not_specialize=[*SIZES, "n_keys", "n_splits"], do_not_specialize_on_alignment=UNALIGNED
)
def decode_kernel(
    q, k, v, tail_k, tail_v, out, lse, sums, partials, cos, sin, scale, cap, n_keys, n_splits,
    plan, gains, biases, strides, n_queries, n_slots,
    SPEC: tl.constexpr,
):  # fmt: skip
    KV_HEADS: tl.constexpr = SPEC.heads // SPEC.group
    batch, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    packed = tl.program_id(2) * SPEC.block_m + tl.arange(0, SPEC.block_m)
    index, head = packed // SPEC.group, kv_head * SPEC.group + packed % SPEC.group
    valid = index < n_queries
    tables = Tables(batch, plan, gains, biases, strides, n_queries, n_slots)
    rows = load_rows(tables, index, valid)
    q_tile = load_rotated(q, batch, head, index, valid, Rotary(cos, sin, n_keys - n_queries), SPEC)

    # Each split takes an equal run of the shared tiles followed by the tail's tiles.
    forks = rows.stop if tail_k is None else load_forks(tables, index, valid)
    turn = tl.maximum(forks, rows.start)  # a sliding window may have passed the fork
    shared, tail = key_span(rows.start, turn), key_span(turn, rows.stop)
    n_shared = tl.cdiv(shared.stop - shared.start, SPEC.block_n)
    n_tail = 0 if tail_k is None else tl.cdiv(tail.stop - tail.start, SPEC.block_n)
    run = tl.cdiv(n_shared + n_tail, n_splits)

    heads = kv_head if SPEC.group == 1 else head[:, None]
    before = Rows(index, rows.start, turn, rows.boosted)
    queries = Queries(q_tile, heads, before, scale * LOG2_E, cap)
    keys = Keys(k, v, kv_head, tables, Rotary(cos, sin, 0), None)
    SUM: tl.constexpr = sums is not None
    empty = empty_softmax(SPEC.block_d, SPEC)
    states = (empty, empty_softmax(LABEL_COLUMNS, SPEC)) if SUM else empty
    states = _attend_run(states, (queries, keys), shared, split * run, run, SUM, SPEC)
    if tail_k is not None:
        own = Queries(q_tile, heads, Rows(index, turn, rows.stop, rows.boosted), queries.scale, cap)
        fork = key_span(forks, rows.stop).start
        own_keys = Keys(tail_k, tail_v, kv_head, tables, Rotary(None, None, 0), fork)
        states = _attend_run(states, (own, own_keys), tail, split * run - n_shared, run, SUM, SPEC)

    state = states[0] if SUM else states
    row = (batch.to(tl.int64) * SPEC.heads + head) * n_queries + index
    if partials is None:
        out_tile = finish_softmax(state, rows.start < rows.stop)
        store_tile(out, batch, head, index, valid, out_tile, SPEC)
        if lse is not None:
            tl.store(lse + row, log_sum_exp(state, rows.start < rows.stop, queries.scale), valid)
        if SUM:
            shares = finish_softmax(states[1], rows.start < rows.stop)
            _store_sums(sums + row * _SUMMED, shares, valid)
    else:
        record = partials + (row * n_splits + split) * (SPEC.block_d + _EXTRA)
        tl.store(record[:, None] + tl.arange(0, SPEC.block_d), state.weighted, valid[:, None])
        tl.store(record + SPEC.block_d + _PEAK, state.peak, valid)
        tl.store(record + SPEC.block_d + _TOTAL, state.total, valid)
        if SUM:
            _store_sums(record + SPEC.block_d, states[1].weighted, valid)


@triton.jit
def _store_sums(addresses, sums, valid):
    labels = tl.arange(0, LABEL_COLUMNS)
    tl.store(addresses[:, None] + labels, sums, valid[:, None] & (labels < _SUMMED))


@triton.jit
def _attend_run(state, context, span, first, count, SUM: tl.constexpr, SPEC: tl.constexpr):
    """Attend to those of tiles [first, first + count) that lie in `span`."""
    start = span.start + tl.maximum(first, 0) * SPEC.block_n
    stop = tl.minimum(span.start + (first + count) * SPEC.block_n, span.stop)
    tables = context[1].tables
    BOOST: tl.constexpr = tables.gains is not None
    INDIRECT: tl.constexpr = BOOST or SUM or tables.plan.key_order is not None
    for base in tl.range(start, stop, SPEC.block_n, num_stages=stages(INDIRECT, SPEC.stages)):
        valid = base + tl.arange(0, SPEC.block_n) < stop
        if SUM:
            state = attend_and_sum(state, context, base, valid, BOOST, SPEC)
        else:
            state = attend(state, context, base, valid, BOOST, SPEC)
    return state


@triton.jit(do_not_specialize=["n_queries", "n_splits"])
def merge_kernel(out, lse, sums, partials, scale, n_queries, n_splits, SPEC: tl.constexpr):
    row = tl.program_id(0)
    splits = tl.arange(0, _MAX_SPLITS)
    valid = splits < n_splits
    record = partials + (row.to(tl.int64) * n_splits + splits) * (SPEC.block_d + _EXTRA)
    values = tl.load(record[:, None] + tl.arange(0, SPEC.block_d), valid[:, None], other=0.0)
    peaks = tl.load(record + SPEC.block_d + _PEAK, valid, other=LOWEST)
    totals = tl.load(record + SPEC.block_d + _TOTAL, valid, other=0.0)

    peak = tl.max(peaks, axis=0, keep_dims=True)
    decay = weigh(peaks, peak, scale * LOG2_E)
    total = tl.sum(totals * decay, axis=0, keep_dims=True)
    merged = Softmax(peak, total, tl.sum(values * decay[:, None], axis=0, keep_dims=True))
    out_tile = finish_softmax(merged, total != 0)
    query, head = row % n_queries + tl.arange(0, 1), row // n_queries
    store_tile(out, head // SPEC.heads, head % SPEC.heads, query, query >= 0, out_tile, SPEC)
    if lse is not None:
        tl.store(lse + row + tl.arange(0, 1), log_sum_exp(merged, total != 0, scale * LOG2_E))
    if sums is not None:
        labels = tl.arange(0, _SUMMED)[None, :]
        parts = tl.load(record[:, None] + SPEC.block_d + labels, valid[:, None], other=0.0)
        merged_sums = Softmax(peak, total, tl.sum(parts * decay[:, None], axis=0, keep_dims=True))
        shares = finish_softmax(merged_sums, total != 0)
        tl.store(sums + row.to(tl.int64) * _SUMMED + labels, shares)


def decode(call: Call, lse: Tensor | None, sums: Tensor | None) -> Tensor:
    """Return the output of at most `DECODE_QUERIES` queries, and fill `lse` and `sums` if given."""
    q, k, v, cos, sin = call.q, call.k, call.v, call.cos, call.sin
    batch, heads, n_queries, _ = q.shape
    _, kv_heads, n_keys, _ = k.shape
    out = torch.empty_like(q)
    spec, tiles = specify("decode", q, k, v, out, call.tail_k, call.tail_v, cos=cos, sin=sin)
    row_tiles = tiles.count_m(n_queries * heads // kv_heads)
    n_splits = count_splits(q.device, batch * kv_heads * row_tiles, tiles.count_n(n_keys))
    n_rows, partials = batch * heads * n_queries, None
    if n_splits > 1:
        size = n_rows * n_splits * (spec.block_d.value + _EXTRA.value)
        partials = q.new_empty(size, dtype=torch.float32)
    target = strided(out)
    launch(
        decode_kernel, (batch * kv_heads, n_splits, row_tiles), spec, tiles,
        strided(q), strided(k), strided(v), strided(call.tail_k), strided(call.tail_v),
        target, lse, sums, partials, table(cos), table(sin), *score_arguments(call),
        n_keys, n_splits, *table_arguments(call),
    )  # fmt: skip
    if n_splits > 1:
        launch(
            merge_kernel, (n_rows,), spec, tiles,
            target, lse, sums, partials, call.scale, n_queries, n_splits,
        )  # fmt: skip
    return out
