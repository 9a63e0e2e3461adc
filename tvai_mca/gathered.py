"""A paged call on a backend that cannot follow a block table: gather each entry's keys first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.plan import STOP, Call, Pages, Plan

Places = tuple[Tensor, Tensor]  # pages, and offsets in them

# Decode steps are gathered about this many elements of k at a time, which a CPU's cache can hold.
_PART = 2**21


class _Part(NamedTuple):
    """Entries that run as one ordinary call: some decode steps, or one chunk.

    queries: (n, rows). An entry with fewer rows than the others repeats its last.
    keys: (n, Lk), likewise.
    """

    entries: Tensor
    plan: Plan
    queries: Tensor
    keys: Places


class _Gathers(NamedTuple):
    pages: Pages
    plan: Plan
    parts: list[_Part]


# A step's layers share a few plans. This is replaced whole, so threads can only cause a rebuild.
_latest: tuple[_Gathers, ...] = ()


def attend_gathered(call: Call, attend: Callable[[Call], Tensor]) -> None:
    assert call.pages is not None
    out = call.output()
    parts = _parts_of(call.pages, call.plan, call.k.shape)
    if call.fresh is not None:
        for part in parts:
            _store(call, part)
    for entries, plan, queries, keys in parts:
        q = call.q[0][:, queries].transpose(0, 1)
        k, v = _gather(call.k, keys), _gather(call.v, keys)
        gains, biases = (
            x if x is None or x.ndim == 1 or len(x) == 1 else x[entries]
            for x in (call.gains, call.biases)
        )
        own = Call(q, k, v, plan, call.scale, gains, softcap=call.softcap, biases=biases)
        out[0][:, queries] = attend(own).transpose(0, 1)


def _gather(cache: Tensor, places: Places) -> Tensor:
    """(n, Hkv, Lk, D). Copying whole lines of a table is much faster than indexing elements."""
    (page, offset), (*sizes, dim), (*strides, unit) = places, cache.shape, cache.stride()
    if unit != 1 or any(stride % dim for stride in strides):
        return cache[page, :, offset].transpose(1, 2)
    steps = [stride // dim for stride in strides]
    n_lines = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    heads = torch.arange(sizes[1], device=cache.device) * steps[1]
    lines = (page * steps[0] + offset * steps[2])[:, None] + heads[:, None]
    table = cache.as_strided((n_lines, dim), (dim, 1))
    return table.index_select(0, lines.flatten()).view(*lines.shape, dim)


def _store(call: Call, part: _Part) -> None:
    assert call.fresh is not None
    columns = call.fresh.columns[part.queries].long()
    kept = columns >= 0
    page, offset = (x.gather(1, columns * kept)[kept] for x in part.keys)
    for cache, fresh in ((call.k, call.fresh.k), (call.v, call.fresh.v)):
        cache[page, :, offset] = fresh[0].transpose(0, 1)[part.queries[kept]]


def _parts_of(pages: Pages, plan: Plan, shape: torch.Size) -> list[_Part]:
    global _latest
    known = tuple(own for own in _latest if own.pages is pages)
    for own in known:
        if own.plan is plan:
            return own.parts
    parts = list(_cut(pages, plan, shape))
    _latest = (*known, _Gathers(pages, plan, parts))
    return parts


def _cut(pages: Pages, plan: Plan, shape: torch.Size) -> Iterator[_Part]:
    def up_to(counts: Tensor) -> Tensor:
        return torch.arange(int(counts.max()), device=counts.device).minimum(counts[:, None] - 1)

    _, kv_heads, page_size, dim = shape
    longest = max([1, *plan.rows[0, STOP, : pages.step_rows].tolist()])
    count = max(1, _PART // (kv_heads * longest * dim))
    steps = [slice(i, min(i + count, pages.n_steps)) for i in range(0, pages.n_steps, count)]
    chunks = [slice(i, i + 1) for i in range(pages.n_steps, len(pages.entries))]
    for own in steps + chunks:
        entries = pages.entries[own].long()
        index = pages.starts[:-1][own, None] + up_to(pages.starts.diff()[own])
        rows = plan.rows[0][:, index].transpose(0, 1).contiguous()
        columns = up_to(rows[:, STOP].amax(dim=1).clamp(min=1))
        labels, key_order = (
            None if x is None else x[entries, : columns.shape[1]].int()
            for x in (plan.labels, plan.key_order)
        )
        if key_order is not None:  # past an entry's last key, its table may hold anything
            every = torch.arange(columns.shape[1], device=columns.device)
            key_order = key_order.where(columns == every, every.int())
        forks = None if plan.forks is None else plan.forks[entries]
        queries = index if plan.query_order is None else plan.query_order[0, index].long()
        keys = pages.table[entries[:, None], columns // page_size].long(), columns % page_size
        yield _Part(entries, Plan(rows, None, key_order, labels, forks), queries, keys)
