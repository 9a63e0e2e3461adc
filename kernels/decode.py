"""The decode kernels: a few queries, with the keys split across programs.

All the queries of all the heads that share a key head sit in one tile, so each key is read once.
That includes both branches of contrastive decoding. Lengths come from the plan, on the device.
The kernel also stores the step's own keys, so a step is one launch, or two if its keys are split.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.cache import fresh_arguments, store_fresh
from tvai_mca.kernels.configs import MAX_SPLITS, count_splits, specify
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import store_tile, strided
from tvai_mca.kernels.rope import Rotary, load_rotated, table
from tvai_mca.kernels.schedule import Tile, entry_rows, key_span, lookups, stages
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
    Tables,
    load_rows,
    paging,
    permute,
    query_entry,
    row_index,
    table_arguments,
)
from tvai_mca.plan import DECODE_QUERIES, SUMMED_LABELS, Call

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_MOST_ROWS = tl.constexpr(DECODE_QUERIES)
_SUMMED = tl.constexpr(SUMMED_LABELS)
# A partial result is block_d values, the sums by label, peak and total, padded to stay aligned.
_PEAK, _TOTAL, _EXTRA = (tl.constexpr(SUMMED_LABELS + n) for n in (0, 1, 4))


@triton.jit(
    do_not_specialize=[*SIZES, "n_keys", "n_splits"],
    do_not_specialize_on_alignment=[*UNALIGNED, "columns"],
)
def decode_kernel(
    q, k, v, fresh_k, fresh_v, columns, out, lse, sums, partials, cos, sin, scale, cap,
    n_keys, n_splits, pages, plan, gains, biases, strides, n_queries, n_slots,
    SPEC: tl.constexpr,
):  # fmt: skip
    KV_HEADS: tl.constexpr = SPEC.heads // SPEC.group
    position, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    batch, first_row, stop_row = entry_rows(pages, position, n_queries)
    tables = Tables(batch, plan, gains, biases, strides, n_queries, n_slots, pages)
    if columns is not None:
        # Every split stores the same values, so none has to wait for another.
        own = first_row + tl.arange(0, _MOST_ROWS)
        store_fresh(k, v, fresh_k, fresh_v, columns, tables, kv_head, own, own < stop_row, SPEC)
        tl.debug_barrier()

    packed = tl.program_id(2) * SPEC.block_m + tl.arange(0, SPEC.block_m)
    index, head = first_row + packed // SPEC.group, kv_head * SPEC.group + packed % SPEC.group
    valid, entry, split = index < stop_row, query_entry(tables), tl.program_id(1)
    rows = load_rows(tables, index, valid)
    rotary = Rotary(cos, sin, n_keys - n_queries)
    q_tile = load_rotated(q, entry, head, rows.query, valid, rotary, SPEC)
    heads = kv_head if SPEC.group == 1 else head[:, None]
    queries = Queries(q_tile, heads, rows, scale * LOG2_E, cap)
    keys = Keys(k, v, kv_head, tables, Rotary(cos, sin, 0), None)

    span = key_span(rows.start, rows.stop, rows.fork)
    share = tl.cdiv(tl.cdiv(span.stop - span.start, SPEC.block_n), n_splits) * SPEC.block_n
    start = span.start + split * share
    stop = tl.minimum(start + share, span.stop)
    SUM: tl.constexpr = sums is not None
    BOOST: tl.constexpr = gains is not None
    INDIRECT: tl.constexpr = lookups(
        plan.key_order is not None, pages is not None, BOOST and SPEC.few == 0
    )
    states = empty_softmax(SPEC.block_d, SPEC)
    if SUM:
        states = (states, empty_softmax(LABEL_COLUMNS, SPEC))
    for base in tl.range(start, stop, SPEC.block_n, num_stages=stages(INDIRECT, SPEC.stages)):
        tile = Tile(base, base + tl.arange(0, SPEC.block_n) < stop, True, None)
        if SUM:
            states = attend_and_sum(states, (queries, keys), tile, BOOST, SPEC)
        else:
            states = attend(states, (queries, keys), tile, BOOST, SPEC)

    state = states[0] if SUM else states
    if partials is None:
        live, at = rows.start < rows.stop, row_index(entry, head, index, n_queries, SPEC)
        store_tile(out, entry, head, rows.query, valid, finish_softmax(state, live), SPEC)
        if lse is not None:
            tl.store(lse + at, log_sum_exp(state, live, queries.scale), valid)
        if SUM:
            _store_sums(sums + at * _SUMMED, finish_softmax(states[1], live), valid)
    else:
        result = (entry.to(tl.int64) * n_queries + index) * SPEC.heads + head
        record = partials + (result * n_splits + split) * (SPEC.block_d + _EXTRA)
        tl.store(record[:, None] + tl.arange(0, SPEC.block_d), state.weighted, valid[:, None])
        tl.store(record + SPEC.block_d + _PEAK, state.peak, valid)
        tl.store(record + SPEC.block_d + _TOTAL, state.total, valid)
        if SUM:
            _store_sums(record + SPEC.block_d, states[1].weighted, valid)


@triton.jit
def _store_sums(addresses, sums, valid):
    labels = tl.arange(0, LABEL_COLUMNS)
    tl.store(addresses[:, None] + labels, sums, valid[:, None] & (labels < _SUMMED))


@triton.jit(do_not_specialize=["n_queries", "n_splits"])
def merge_kernel(
    out, lse, sums, partials, scale, query_order, n_queries, n_splits, SPEC: tl.constexpr
):
    result = tl.program_id(0)
    splits = tl.arange(0, _MAX_SPLITS)
    valid = splits < n_splits
    record = partials + (result.to(tl.int64) * n_splits + splits) * (SPEC.block_d + _EXTRA)
    values = tl.load(record[:, None] + tl.arange(0, SPEC.block_d), valid[:, None], other=0.0)
    peaks = tl.load(record + SPEC.block_d + _PEAK, valid, other=LOWEST)
    totals = tl.load(record + SPEC.block_d + _TOTAL, valid, other=0.0)

    peak = tl.max(peaks, axis=0, keep_dims=True)
    decay = weigh(peaks, peak, scale * LOG2_E)
    total = tl.sum(totals * decay, axis=0, keep_dims=True)
    merged = Softmax(peak, total, tl.sum(values * decay[:, None], axis=0, keep_dims=True))
    out_tile = finish_softmax(merged, total != 0)
    row, head = result // SPEC.heads, result % SPEC.heads
    entry, index = row // n_queries, row % n_queries + tl.arange(0, 1)
    query = permute(query_order, entry, n_queries, index, None)
    store_tile(out, entry, head, query, query >= 0, out_tile, SPEC)
    at = row_index(entry, head, index, n_queries, SPEC)
    if lse is not None:
        tl.store(lse + at, log_sum_exp(merged, total != 0, scale * LOG2_E))
    if sums is not None:
        labels = tl.arange(0, _SUMMED)[None, :]
        parts = tl.load(record[:, None] + SPEC.block_d + labels, valid[:, None], other=0.0)
        merged_sums = Softmax(peak, total, tl.sum(parts * decay[:, None], axis=0, keep_dims=True))
        shares = finish_softmax(merged_sums, total != 0)
        tl.store(sums + at[:, None] * _SUMMED + labels, shares)


def decode(call: Call, out: Tensor, lse: Tensor | None, sums: Tensor | None) -> None:
    """Fill `out`, and `lse` and `sums` if given, for a call's few queries or its paged steps."""
    q, k, v, cos, sin, pages = call.q, call.k, call.v, call.cos, call.sin, call.pages
    batch, heads, widest, _ = q.shape
    _, kv_heads, n_keys, _ = k.shape
    n_rows = batch * widest
    if pages is not None:
        batch, n_rows, n_keys = pages.n_steps, pages.step_rows, pages.most_keys
        widest = -(-n_rows // batch)
    fresh = () if call.fresh is None else call.fresh[:2]
    spec, tiles = specify(
        "decode", q, k, v, out, *fresh, cos=cos, sin=sin, paged=pages is not None, step_rows=widest,
        segments=call.n_segments,
    )  # fmt: skip
    row_tiles = tiles.count_m(widest * heads // kv_heads)
    n_splits = count_splits(q.device, batch * kv_heads * row_tiles, tiles.count_n(n_keys))
    partials = None
    if n_splits > 1:
        size = n_rows * heads * n_splits * (spec.block_d.value + _EXTRA.value)
        partials = q.new_empty(size, dtype=torch.float32)
    target = strided(out)
    launch(
        decode_kernel, (batch * kv_heads, n_splits, row_tiles), spec, tiles,
        strided(q), strided(k), strided(v), *fresh_arguments(call), target, lse, sums, partials,
        table(cos), table(sin), *score_arguments(call), n_keys, n_splits, paging(call),
        *table_arguments(call),
    )  # fmt: skip
    if n_splits > 1:
        launch(
            merge_kernel, (n_rows * heads,), spec, tiles,
            target, lse, sums, partials, call.scale, call.plan.query_order,
            call.plan.rows.shape[2], n_splits,
        )  # fmt: skip
