"""Putting the queries' own keys and values in the cache."""

from typing import Any

import triton
import triton.language as tl

from tvai_mca.kernels.configs import specify
from tvai_mca.kernels.launch import launch
from tvai_mca.kernels.memory import load_tile, store_tile, strided
from tvai_mca.kernels.schedule import count_row_tiles, locate_rows
from tvai_mca.kernels.tables import (
    CHUNKS,
    Tables,
    chunk_arguments,
    key_places,
    query_entry,
    row_queries,
)
from tvai_mca.plan import Call


def fresh_arguments(call: Call) -> tuple[Any, ...]:
    """A kernel's `fresh_k`, `fresh_v` and `columns`."""
    k, v, columns = call.fresh or (None, None, None)
    return strided(k), strided(v), columns


@triton.jit
def store_fresh(k, v, fresh_k, fresh_v, columns, tables, head, rows, valid, SPEC: tl.constexpr):
    queries = row_queries(tables, rows, valid)
    tokens = tl.load(columns + queries, valid, other=-1).to(tl.int32)
    kept, entry = tokens >= 0, query_entry(tables)
    outer, inner = key_places(tables, tokens, kept, SPEC)
    k_tile = load_tile(fresh_k, entry, head, queries, kept, SPEC)
    v_tile = load_tile(fresh_v, entry, head, queries, kept, SPEC)
    store_tile(k, outer, head, inner, kept, k_tile, SPEC)
    store_tile(v, outer, head, inner, kept, v_tile, SPEC)


@triton.jit(do_not_specialize=[*CHUNKS, "n_queries"])
def store_kernel(
    k, v, fresh_k, fresh_v, columns, pages, first_chunk, n_entries, plan, n_queries,
    SPEC: tl.constexpr,
):  # fmt: skip
    batch, head, index, valid = locate_rows(pages, first_chunk, n_entries, n_queries, SPEC)
    tables = Tables(batch, plan, None, None, None, n_queries, None, pages)
    store_fresh(k, v, fresh_k, fresh_v, columns, tables, head, index, valid, SPEC)


def store(call: Call) -> None:
    """For a prefill, whose programs read each other's keys. A decode step stores its own."""
    if call.fresh is None:
        return
    k, v, fresh = call.k, call.v, call.fresh
    spec, tiles = specify("copy", fresh.k, k, v, fresh.v, paged=call.pages is not None)
    launch(
        store_kernel, (k.shape[1] * count_row_tiles(call, tiles),), spec, tiles,
        strided(k), strided(v), *fresh_arguments(call), *chunk_arguments(call),
        call.plan, call.plan.rows.shape[2],
    )  # fmt: skip
