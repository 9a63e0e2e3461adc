"""Reading a `Plan` and the gains inside a kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tvai_mca import plan as planes
from tvai_mca.plan import Plan

_PLANES = tl.constexpr(planes.PLANES)
_START = tl.constexpr(planes.START)
_STOP = tl.constexpr(planes.STOP)
_BOOSTED = tl.constexpr(planes.BOOSTED)
_FORK = tl.constexpr(planes.FORK)

# These change from call to call, so Triton must not compile a kernel for each value.
SIZES = ["n_queries", "n_slots", "gains_stride"]


class Tables(NamedTuple):
    """One batch entry's view of the plan."""

    batch: Any
    plan: Any
    gains: Any
    n_queries: Any
    n_slots: Any
    gains_stride: Any


class Rows(NamedTuple):
    """A tile of the plan's rows. Those past the end see nothing."""

    query: Any
    start: Any
    stop: Any
    boosted: Any


def table_arguments(plan: Plan, gains: Tensor | None) -> tuple[Any, ...]:
    """The kernel arguments that make up `Tables`, after `batch`."""
    per_slot = plan.labels if plan.labels is not None else plan.key_order
    n_slots = 0 if per_slot is None else per_slot.shape[1]
    gains_stride = 0 if gains is None or gains.ndim == 1 else gains.shape[1]
    return plan, gains, plan.rows.shape[2], n_slots, gains_stride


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
def key_gains(tables, slots, valid):
    batch, labels = tables.batch.to(tl.int64), key_labels(tables, slots, valid)
    gains = tl.load(tables.gains + batch * tables.gains_stride + labels - 1, labels > 0, other=0.0)
    # An identity. Without it, Triton 3.6 has each thread fetch all the columns that it holds.
    return tl.gather(gains, tl.arange(0, slots.shape[0]), axis=0)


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
