"""The prefill kernel: one program per tile of queries."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tvai_mca.kernels.cache import store
from tvai_mca.kernels.configs import specify
from tvai_mca.kernels.late import walk_late
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import describable, describe, store_tile, strided
from tvai_mca.kernels.rope import Rotary, load_rotated, rotate, table
from tvai_mca.kernels.schedule import count_row_tiles, key_span, locate_rows, walk, walk_keys
from tvai_mca.kernels.score import LOG2_E, score_arguments
from tvai_mca.kernels.softmax import empty_softmax, finish_softmax, gave_up, log_sum_exp
from tvai_mca.kernels.step import Keys, Queries, attend
from tvai_mca.kernels.tables import (
    CHUNKS,
    SIZES,
    UNALIGNED,
    Tables,
    chunk_arguments,
    load_rows,
    query_entry,
    row_statistic,
    table_arguments,
)
from tvai_mca.kernels.vendor import vendor_prefill
from tvai_mca.plan import Call


@triton.jit
def _walk(state, context, span, INDIRECT: tl.constexpr, BOOST: tl.constexpr, SPEC: tl.constexpr):
    return walk(attend, gave_up, state, context, span, SPEC.block_n, INDIRECT, BOOST, SPEC)


@triton.jit(do_not_specialize=[*SIZES, *CHUNKS, "n_keys"], do_not_specialize_on_alignment=UNALIGNED)
def forward_kernel(
    q, k, v, k_described, v_described, out, lse, cos, sin, scale, cap, n_keys,
    pages, first_chunk, n_entries, plan, gains, biases, strides, n_queries, n_slots,
    SPEC: tl.constexpr,
):  # fmt: skip
    batch, head, index, valid = locate_rows(pages, first_chunk, n_entries, n_queries, SPEC)
    tables = Tables(batch, plan, gains, biases, strides, n_queries, n_slots, pages)
    rows, entry = load_rows(tables, index, valid), query_entry(tables)
    live = rows.start < rows.stop

    rotary = Rotary(cos, sin, n_keys - n_queries)
    q_tile = load_rotated(q, entry, head, rows.query, valid, rotary, SPEC)
    queries = Queries(q_tile, head, rows, scale * LOG2_E, cap)
    described = None if k_described is None else (k_described, v_described)
    keys = Keys(k, v, head // SPEC.group, tables, Rotary(None, None, 0), described)
    state = empty_softmax(SPEC.block_d, SPEC)
    span = key_span(rows.start, rows.stop, rows.fork)
    if SPEC.late:
        state = walk_late(state, (queries, keys), span, tables, rows, SPEC)
    else:
        state = walk_keys(_walk, state, (queries, keys), span, tables, rows, SPEC)

    store_tile(out, entry, head, rows.query, valid, finish_softmax(state, live), SPEC)
    if lse is not None:
        row_lse = log_sum_exp(state, live, queries.scale)
        tl.store(row_statistic(lse, tables, head, index, SPEC), row_lse, valid)


def prefill(call: Call, out: Tensor, lse: Tensor | None) -> Tensor:
    """Return the output, mostly in `out`, and fill `lse` (B, H, Lq) if it is given."""
    store(call)
    q, k, v, cos, sin = call.q, call.k, call.v, call.cos, call.sin
    (_, heads, n_queries, _), paged = q.shape, call.pages is not None
    if cos is not None and sin is not None:
        k = rotate(k, cos, sin)  # once, where the loop would do it for every tile of queries
    spec, tiles = specify("forward", q, k, v, out, cos=cos, sin=sin, paged=paged)
    if lse is None and not paged and 0 < tiles.vendor_from <= n_queries:  # noqa: SIM102
        if (by_vendor := vendor_prefill(call._replace(fresh=None))) is not None:
            return by_vendor
    described: list[Any] = [None, None]
    if tiles.tma and not paged and call.plan.key_order is None and all(map(describable, (k, v))):
        described = [describe(x, tiles.block_n, spec.block_d.value) for x in (k, v)]
    launch(
        forward_kernel, (heads * count_row_tiles(call, tiles),), spec, tiles,
        strided(q), strided(k), strided(v), *described, strided(out), lse,
        table(cos), table(sin), *score_arguments(call), k.shape[2],
        *chunk_arguments(call), *table_arguments(call),
    )  # fmt: skip
    return out
