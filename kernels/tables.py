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
_FORK = tl.constexpr(planes.FORK)

# These change from call to call, so Triton must not compile a kernel for each value.
SIZES = ["n_queries", "n_slots"]
# A layer's tables are slices of a larger one, so they start at any address.
UNALIGNED = ["gains", "biases"]


class Strides(NamedTuple):
    """The steps through the gains and the biases. A table that all heads share has None."""

    gains_batch: Any
    gains_head: Any
    biases_batch: Any
    biases_head: Any


class Tables(NamedTuple):
    """One batch entry's view of the plan. `gains` is None only if nothing is boosted."""

    batch: Any
    plan: Any
    gains: Any
    biases: Any
    strides: Any
    n_queries: Any
    n_slots: Any


class Rows(NamedTuple):
    """A tile of the plan's rows. Those past the end see nothing."""

    query: Any
    start: Any
    stop: Any
    boosted: Any


def table_arguments(call: Call) -> tuple[Any, ...]:
    """The kernel arguments that make up `Tables`, after `batch`."""
    plan, gains, biases = call.plan, call.gains, call.biases
    if gains is None and biases is not None:
        gains = torch.zeros_like(biases)
    per_slot = plan.labels if plan.labels is not None else plan.key_order
    n_slots = 0 if per_slot is None else per_slot.shape[1]
    strides = Strides(*_strides(gains), *_strides(biases))
    return plan, gains, biases, strides, plan.rows.shape[2], n_slots


def _strides(table: Tensor | None) -> tuple[int, int | None]:
    if table is None or table.ndim == 1:
        return 0, None
    return table.stride(0) if len(table) > 1 else 0, table.stride(1) if table.ndim == 3 else None


@triton.jit
def load_rows(tables, rows, valid):
    query = _permute(tables.plan.query_order, tables.batch, tables.n_queries, rows, valid)
    start = _plane(tables, _START, rows, valid)
    stop = _plane(tables, _STOP, rows, valid)
    boosted = tl.zeros(rows.shape, tl.int1)
    if tables.gains is not None:
        boosted = _plane(tables, _BOOSTED, rows, valid) != 0
    return Rows(query, start, stop, boosted)


@triton.jit
def load_forks(tables, rows, valid):
    return _plane(tables, _FORK, rows, valid)


@triton.jit
def key_tokens(tables, slots, valid):
    return _permute(tables.plan.key_order, tables.batch, tables.n_slots, slots, valid)


@triton.jit
def key_labels(tables, slots, valid):
    first = tables.batch.to(tl.int64) * tables.n_slots
    return load_vector(tables.plan.labels + first + slots, valid)


@triton.jit
def key_gains(tables, head, labels):
    """(keys,) for a scalar `head`. For a column with each row's head, it may be (rows, keys)."""
    first = tables.gains + tables.batch.to(tl.int64) * tables.strides.gains_batch
    return _look_up(first, head, tables.strides.gains_head, labels)


@triton.jit
def key_biases(tables, head, labels):
    first = tables.biases + tables.batch.to(tl.int64) * tables.strides.biases_batch
    return _look_up(first, head, tables.strides.biases_head, labels)


@triton.jit
def _look_up(first, head, head_stride, labels):
    if head_stride is not None:
        first += head * head_stride
    values = tl.load(first + labels - 1, labels > 0, other=0.0)
    if len(values.shape) == 1:
        # An identity. Without it, Triton 3.6 has each thread fetch all the columns that it holds.
        values = tl.gather(values, tl.arange(0, labels.shape[0]), axis=0)
    return values


@triton.jit
def row_statistic(buffer, tables, head, rows, SPEC: tl.constexpr):
    """Addresses in a contiguous (B, H, Lq) buffer that is kept in the plan's row order."""
    return buffer + (tables.batch.to(tl.int64) * SPEC.heads + head) * tables.n_queries + rows


@triton.jit
def load_vector(address, valid):
    """Load, with zeros where not `valid` (None: all are)."""
    return tl.load(address) if valid is None else tl.load(address, valid, other=0)


@triton.jit
def _plane(tables, PLANE: tl.constexpr, rows, valid):
    plane = tables.batch.to(tl.int64) * _PLANES + PLANE
    return load_vector(tables.plan.rows + plane * tables.n_queries + rows, valid)


@triton.jit
def _permute(order, batch, length, index, valid):
    if order is not None:
        index = load_vector(order + batch.to(tl.int64) * length + index, valid)
    return index
