"""Reading a `Plan` and the gains and biases inside a kernel."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tvai_mca import plan as planes
from tvai_mca.plan import Call

_PLANES = tl.constexpr(planes.PLANES)
_START = tl.constexpr(planes.START)
_STOP = tl.constexpr(planes.STOP)
_BOOSTED = tl.constexpr(planes.BOOSTED)

# These change from call to call, so Triton must not compile a kernel for each value.
SIZES = ["n_queries", "n_slots"]
CHUNKS = ["first_chunk", "n_entries"]
# A layer's tables are slices of a larger one, so they start at any address.
UNALIGNED = ["gains", "biases"]


class Strides(NamedTuple):
    """The steps through the gains and the biases. A table that all heads share has None."""

    gains_batch: Any
    gains_head: Any
    biases_batch: Any
    biases_head: Any


class Paging(NamedTuple):
    """The tensors of a call's `Pages`, and the step from one entry's block table to the next."""

    table: Any
    entries: Any
    starts: Any
    stride: Any


class Tables(NamedTuple):
    """One batch entry's view of the plan. `gains` is None only if nothing is boosted."""

    batch: Any
    plan: Any
    gains: Any
    biases: Any
    strides: Any
    n_queries: Any
    n_slots: Any
    pages: Any


class Rows(NamedTuple):
    """A tile of the plan's rows. Those past the end see nothing. One branch forks at `stop`."""

    query: Any
    start: Any
    stop: Any
    boosted: Any
    fork: Any


def table_arguments(call: Call) -> tuple[Any, ...]:
    """The kernel arguments that make up `Tables`, after `batch`."""
    plan, gains, biases = call.plan, call.gains, call.biases
    if gains is None and biases is not None:
        gains = torch.zeros_like(biases)
    per_slot = plan.labels if plan.labels is not None else plan.key_order
    n_slots = 0 if per_slot is None else per_slot.shape[1]
    strides = Strides(*_strides(gains), *_strides(biases))
    return plan, gains, biases, strides, plan.rows.shape[2], n_slots


def paging(call: Call) -> Paging | None:
    if (pages := call.pages) is None:
        return None
    return Paging(pages.table, pages.entries, pages.starts, pages.table.stride(0))


def chunk_arguments(call: Call) -> tuple[Any, ...]:
    """A prefill kernel's `pages`, `first_chunk` and `n_entries`."""
    if (pages := call.pages) is None:
        return None, None, None
    return paging(call), pages.n_steps, len(pages.entries)


def _strides(table: Tensor | None) -> tuple[int, int | None]:
    if table is None or table.ndim == 1:
        return 0, None
    batch, head, *_ = table.stride()
    return batch if table.shape[0] > 1 else 0, head if table.ndim == 3 else None


@triton.jit
def load_rows(tables, rows, valid):
    start = _plane(tables, _START, rows, valid)
    stop = _plane(tables, _STOP, rows, valid)
    boosted = tl.zeros(rows.shape, tl.int1)
    if tables.gains is not None:
        boosted = _plane(tables, _BOOSTED, rows, valid) != 0
    fork = stop
    if tables.plan.forks is not None:
        fork = tl.minimum(stop, tl.load(tables.plan.forks + tables.batch))
    return Rows(row_queries(tables, rows, valid), start, stop, boosted, fork)


@triton.jit
def query_entry(tables):
    """The batch entry of the queries and the rows. A ragged batch has them all in one."""
    return tables.batch if tables.pages is None else tl.zeros_like(tables.batch)


@triton.jit
def row_queries(tables, rows, valid):
    return permute(tables.plan.query_order, query_entry(tables), tables.n_queries, rows, valid)


@triton.jit
def key_tokens(tables, slots, valid):
    if tables.plan.key_order is not None and valid is None:
        slots = slots.to(tl.uint32)  # on Triton 3.9, signed ones lengthen dq's unmasked loop
    return permute(tables.plan.key_order, tables.batch, tables.n_slots, slots, valid)


@triton.jit
def key_places(tables, tokens, valid, SPEC: tl.constexpr):
    """Where the cache has these keys: a batch entry and indices, or each one's page and offset."""
    outer, inner = tables.batch, tokens
    if tables.pages is not None:
        pages = tables.pages.table + tables.batch.to(tl.int64) * tables.pages.stride
        tokens = tokens.to(tl.uint32)  # which spares the arithmetic every sign
        outer = load_vector(pages + tokens // SPEC.page, valid).to(tl.uint32)
        inner = tokens % SPEC.page
    return outer, inner


@triton.jit
def key_labels(tables, slots, valid):
    first = tables.batch.to(tl.int64) * tables.n_slots
    return load_vector(tables.plan.labels + first + slots, valid).to(tl.int32)


@triton.jit
def key_gains(tables, head, labels, SPEC: tl.constexpr):
    """(keys,) for a scalar `head`. For a column with each row's head, it may be (rows, keys)."""
    first = tables.gains + tables.batch.to(tl.int64) * tables.strides.gains_batch
    return _look_up(first, head, tables.strides.gains_head, labels, SPEC)


@triton.jit
def key_biases(tables, head, labels, SPEC: tl.constexpr):
    first = tables.biases + tables.batch.to(tl.int64) * tables.strides.biases_batch
    return _look_up(first, head, tables.strides.biases_head, labels, SPEC)


@triton.jit
def _look_up(first, head, head_stride, labels, SPEC: tl.constexpr):
    if head_stride is not None:
        first += head * head_stride
    if SPEC.few > 0:  # the compiler takes these loads out of the loop
        values = 0.0
        for segment in tl.static_range(SPEC.few):
            values = tl.where(labels == segment + 1, tl.load(first + segment), values)
    else:
        values = tl.load(first + labels - 1, labels > 0, other=0.0)
        if len(values.shape) == 1:
            # An identity. Without it, Triton 3.6 has each thread fetch every column that it holds.
            values = tl.gather(values, tl.arange(0, labels.shape[0]), axis=0)
    return values


@triton.jit
def row_statistic(buffer, tables, head, rows, SPEC: tl.constexpr):
    """Addresses in a contiguous (B, H, Lq) buffer that is kept in the plan's row order."""
    return buffer + row_index(tables.batch, head, rows, tables.n_queries, SPEC)


@triton.jit
def row_index(batch, head, rows, n_queries, SPEC: tl.constexpr):
    return (batch.to(tl.int64) * SPEC.heads + head) * n_queries + rows


@triton.jit
def load_vector(address, valid):
    """Load, with zeros where not `valid` (None: all are)."""
    return tl.load(address) if valid is None else tl.load(address, valid, other=0)


@triton.jit
def _plane(tables, PLANE: tl.constexpr, rows, valid):
    plane = query_entry(tables).to(tl.int64) * _PLANES + PLANE
    return load_vector(tables.plan.rows + plane * tables.n_queries + rows, valid)


@triton.jit
def permute(order, batch, length, index, valid):
    if order is not None:
        index = load_vector(order + batch.to(tl.int64) * length + index, valid)
    return index
