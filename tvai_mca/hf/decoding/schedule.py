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
from tvai_mca.plan import Fork, Plan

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
            own = tuple(Route(Plan(p.rows[i], *p[1:]), columns[i]) for p, columns in routes)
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
    branches = sequence.branches
    length = sequence.length - (store.column(sequence.length) - store.size) // branches
    known = sequence.history.tokens.resize(length)
    window = store.window if store.window is not None and store.window.size < length else None
    if alone and window is None:  # every key is visible, so spare the backends a gather
        known = known._replace(advance=torch.ones_like(known.ids), offset=0 * known.ids)
    keys = group_keys(known, sequence.history.labels, window, blocks)
    keys = in_columns(keys, store.held(length))
    branch = torch.arange(branches, device="cpu")
    queries = store.index(tokens).repeat_interleave(branches).expand(len(known.ids), -1)
    boosted = (branch == branches - 1).repeat(len(tokens)).expand_as(queries)
    fork = None if store.fork is None else Fork(store.index(store.fork), boosted)
    plan = keys.plan(boosted, sort=not keys.is_sorted(), queries=queries, window=window, fork=fork)
    by_step = plan.rows_by_query().unflatten(2, (-1, branches)).permute(2, 0, 1, 3).contiguous()
    order, labels = (x if x is None else x[:, : store.size].contiguous() for x in plan[2:4])
    columns = store.column(tokens)[:, None] + branch
    return Route(Plan(by_step, None, order, labels, plan.forks), columns)
