"""The decode steps of `generate`, planned ahead so that a step uploads nothing and never waits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tvai_mca.hf.models.families import Blocks
from tvai_mca.hf.runtime.passes import Decode, Placed, Route, to_device
from tvai_mca.hf.runtime.prefill import group_keys, in_columns
from tvai_mca.hf.runtime.recurrent import StandIn
from tvai_mca.hf.runtime.request import Handover
from tvai_mca.hf.runtime.sequence import Sequence
from tvai_mca.hf.runtime.store import Store
from tvai_mca.method.branch import Branch
from tvai_mca.plan import Plan

_STEPS_AT_ONCE = 256


def decode_steps(
    handover: Handover, budget: int, blocks: Blocks | None
) -> Iterator[tuple[Decode, Tensor]]:
    """Yield each step with its position ids. The sequence counts a token as its step is taken."""
    prefill, position = handover
    sequence, device = prefill.sequence, prefill.routes.device
    assert sequence is not None
    assert sequence.prompt_length is not None
    prompt, branches = sequence.prompt_length, sequence.branches
    alone = all(store.fork in (None, prompt - 1) for store in sequence.stores)
    while True:
        left = prompt + budget - sequence.length
        left = left if left > 0 else _STEPS_AT_ONCE  # a custom loop may go past the budget
        count = min(sequence.make_room(left), left, _STEPS_AT_ONCE)
        tokens = sequence.length + torch.arange(count, device="cpu")
        routes = tuple(_route(sequence, store, tokens, blocks, alone) for store in sequence.stores)
        routes = to_device(routes, device)
        tokens = tokens.to(device)
        positions = position + (tokens - prompt).view(-1, *[1] * position.ndim).to(position)
        positions = positions.repeat_interleave(branches, dim=-1)
        offsets = tokens[:, None] - torch.arange(branches, device=device)
        for i, position_ids in enumerate(positions):
            own = tuple(Route(Plan(p.rows[i], *p[1:]), columns[i]) for p, columns, _ in routes)
            stand_in = None
            if prefill.stand_in is not None and sequence.states is not None:
                stand_in = StandIn(sequence.states, offsets[i], branches=branches)
            sequence.length += 1
            step = Decode(
                prefill.anatomy,
                sequence,
                Placed(own, device),
                prefill.boosts,
                prefill.head_share,
                prefill.backend,
                prefill.observer,
                stand_in,
            )
            yield step, position_ids


def _route(
    sequence: Sequence, store: Store, tokens: Tensor, blocks: Blocks | None, alone: bool
) -> Route:
    """For all of `tokens` at once: rows (step, B, PLANES, branch) and columns (step, branch).

    `alone` says that no prompt token but the last has a twin.
    """
    assert sequence.history is not None
    # Plan for every column, so that the tables keep their size from step to step.
    length = sequence.length + store.capacity - store.column(sequence.length)
    known = sequence.history.tokens.resize(length)
    window = store.window if store.window is not None and store.window.size < length else None
    if alone and window is None:  # every key is visible, so spare the backends a gather
        known = known._replace(advance=torch.ones_like(known.ids), offset=0 * known.ids)
    keys = group_keys(known, sequence.history.labels, window, blocks)
    keys = in_columns(keys, store.held(length))
    columns = tokens + store.column(0)
    queries = columns.expand(len(known.ids), -1)
    plan = keys.plan(queries >= 0, sort=not keys.is_sorted(), queries=queries, window=window)
    rows, by_branch = [plan.rows], [columns]
    if store.fork is not None:
        rows = Branch.step_rows(plan, store.column(store.fork))
        by_branch.append(store.capacity + tokens - store.fork)
    by_step = torch.stack(rows, dim=3).permute(2, 0, 1, 3).contiguous()
    # Generated tokens are in order already, so the plan's query order says nothing.
    return Route(Plan(by_step, None, plan.key_order, plan.labels), torch.stack(by_branch, dim=1))
