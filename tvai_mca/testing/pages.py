"""Ordinary calls, laid out as a server would have them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tvai_mca import ops
from tvai_mca.plan import Call, Fresh, Pages, Plan


def paged_job(call: Call, backend: str) -> Callable[[], Tensor]:
    """Put the keys on pages, and return a function that computes the output of `call` there."""
    batch, _, n_queries, _ = call.q.shape
    entries = [
        call._replace(
            q=call.q[[b]],
            k=call.k[[b]],
            v=call.v[[b]],
            plan=Plan._make(None if table is None else table[[b]] for table in call.plan),
        )
        for b in range(batch)
    ]
    paged = on_pages(entries, page_size=16)._replace(gains=call.gains, biases=call.biases)
    out = torch.empty_like(paged.q)
    paged, result = paged._replace(out=out), out[0].unflatten(1, (batch, n_queries)).transpose(0, 1)

    def job() -> Tensor:
        ops.attend_paged(paged, backend)
        return result

    return job


def on_pages(calls: Sequence[Call], page_size: int) -> Call:
    """Calls of one batch entry each, decode steps first, as a paged call without gains and biases.

    The pages are shuffled. Every unused place holds NaN, as do those of the queries' own keys,
    which come as `fresh`.
    """
    first, device = calls[0], calls[0].q.device
    lengths, counts = [own.k.shape[2] for own in calls], [own.q.shape[2] for own in calls]
    needs = [-(-length // page_size) for length in lengths]
    shuffled = 1 + torch.randperm(sum(needs), generator=torch.Generator().manual_seed(0))
    table = pad_sequence(list(shuffled.split(needs)), batch_first=True).to(device)
    _, kv_heads, _, dim = first.k.shape
    cache = first.k.new_full((1 + sum(needs), kv_heads, page_size, 2 * dim), torch.nan)
    fresh, columns = [], []
    for own, pages, count in zip(calls, table, counts, strict=True):
        both = torch.cat([own.k, own.v], dim=3)[0].transpose(0, 1)
        old = torch.arange(len(both) - count, device=device)
        cache[pages[old // page_size], :, old % page_size] = both[old]
        fresh.append(both[len(old) :])
        columns.append(torch.arange(len(old), len(both), device=device))

    starts = torch.tensor([0, *counts], device=device).cumsum(dim=0).int()
    n_steps = next((i for i, count in enumerate(counts) if count > 2), len(calls))
    entries = torch.arange(len(calls), dtype=torch.int32, device=device)
    fresh_k, fresh_v = torch.cat(fresh).transpose(0, 1)[None].chunk(2, dim=3)
    k, v = cache.chunk(2, dim=3)
    return first._replace(
        q=torch.cat([own.q.transpose(1, 2) for own in calls], dim=1).transpose(1, 2),
        k=k,
        v=v,
        plan=_joined([own.plan for own in calls], starts),
        gains=None,
        biases=None,
        fresh=Fresh(fresh_k, fresh_v, torch.cat(columns).int()),
        pages=Pages(table.int(), entries, starts, n_steps, sum(counts[:n_steps]), max(lengths)),
    )


def _joined(plans: Sequence[Plan], starts: Tensor) -> Plan:
    """The plans have the same tables, but for the order of their queries."""
    order = torch.arange(int(starts[-1]), dtype=torch.int32, device=starts.device)
    for plan, start in zip(plans, starts.tolist(), strict=False):
        if plan.query_order is not None:
            order[start : start + plan.rows.shape[2]] = start + plan.query_order[0]
    rows, _, key_orders, labels, forks = zip(*plans, strict=True)
    return Plan(
        torch.cat(rows, dim=2),
        order[None],
        None if key_orders[0] is None else pad_sequence([x[0] for x in key_orders], True),
        None if labels[0] is None else pad_sequence([x[0] for x in labels], True).byte(),
        None if forks[0] is None else torch.cat(forks),
    )
