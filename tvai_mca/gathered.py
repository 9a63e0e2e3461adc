"""A paged call on a backend that cannot follow a block table: gather each entry's keys first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.plan import STOP, Call, Pages, Plan

Places = tuple[Tensor, Tensor]  # pages, and offsets in them


class _Part(NamedTuple):
    """Entries that run as one ordinary call: all the decode steps, or one chunk.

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


def attend_gathered(call: Call, out: Tensor, attend: Callable[[Call], Tensor]) -> None:
    assert call.pages is not None
    parts = _parts_of(call.pages, call.plan, call.k.shape[2])
    if call.fresh is not None:
        for part in parts:
            _store(call, part)
    for entries, plan, queries, (page, offset) in parts:
        q = call.q[0][:, queries].transpose(0, 1)
        k, v = (x[page, :, offset].transpose(1, 2) for x in (call.k, call.v))
        gains, biases = (
            x if x is None or x.ndim == 1 or len(x) == 1 else x[entries]
            for x in (call.gains, call.biases)
        )
        own = Call(q, k, v, plan, call.scale, gains, softcap=call.softcap, biases=biases)
        out[0][:, queries] = attend(own).transpose(0, 1)


def _store(call: Call, part: _Part) -> None:
    assert call.fresh is not None
    columns = call.fresh.columns[part.queries].long()
    kept = columns >= 0
    page, offset = (x.gather(1, columns * kept)[kept] for x in part.keys)
    for cache, fresh in ((call.k, call.fresh.k), (call.v, call.fresh.v)):
        cache[page, :, offset] = fresh[0].transpose(0, 1)[part.queries[kept]]


def _parts_of(pages: Pages, plan: Plan, page_size: int) -> list[_Part]:
    global _latest
    known = tuple(own for own in _latest if own.pages is pages)
    for own in known:
        if own.plan is plan:
            return own.parts
    parts = list(_cut(pages, plan, page_size))
    _latest = (*known, _Gathers(pages, plan, parts))
    return parts


def _cut(pages: Pages, plan: Plan, page_size: int) -> Iterator[_Part]:
    def up_to(counts: Tensor) -> Tensor:
        return torch.arange(int(counts.max()), device=counts.device).minimum(counts[:, None] - 1)

    chunks = [slice(i, i + 1) for i in range(pages.n_steps, len(pages.entries))]
    for own in [slice(pages.n_steps)] * (pages.n_steps > 0) + chunks:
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
