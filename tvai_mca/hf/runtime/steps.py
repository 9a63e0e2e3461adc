"""Decode steps, planned ahead so that a step uploads nothing and never waits for the device."""

import torch
from torch import Tensor

from tvai_mca.hf.models.families import Blocks
from tvai_mca.hf.runtime.passes import Decode, Placed, Prefill, Route, to_device
from tvai_mca.hf.runtime.prefill import group_keys, in_columns
from tvai_mca.hf.runtime.recurrent import StandIn
from tvai_mca.hf.runtime.sequence import Sequence
from tvai_mca.hf.runtime.store import Store
from tvai_mca.plan import Fork, Plan

_AT_ONCE = 256


class Steps:
    """The steps that follow a prefill. A sequence may keep them, so they do not refer to it.

    position: (B, 1) or (axes, B, 1), the first step's position ids.
    budget: how many steps to expect at most. More may be taken.
    planned: the tokens whose steps were last planned together.
    """

    def __init__(
        self, prefill: Prefill, position: Tensor, budget: int, blocks: Blocks | None
    ) -> None:
        assert prefill.sequence is not None
        self.position, self.start = position, prefill.sequence.length
        self._stop, self._blocks, self._device = self.start + budget, blocks, prefill.routes.device
        self._common = prefill.boosts, prefill.head_share, prefill.backend, prefill.observer
        self._needs_stand_in = prefill.stand_in is not None
        self.planned = range(0)

    def next(self, sequence: Sequence) -> tuple[Decode, Tensor]:
        """The step for the token after the sequence's last, and its position ids."""
        if sequence.length not in self.planned:
            self._plan(sequence)
        i, stand_in = sequence.length - self.planned.start, None
        routes = tuple(Route(Plan(p.rows[i], *p[1:]), columns[i]) for p, columns in self._routes)
        if self._needs_stand_in and sequence.states is not None:
            stand_in = StandIn(sequence.states, self._offsets[i], branches=sequence.branches)
        placed = Placed(routes, self._device)
        step = Decode(sequence.anatomy, sequence, placed, *self._common, stand_in)
        return step, self._positions[i]

    def _plan(self, sequence: Sequence) -> None:
        left = self._stop - sequence.length if sequence.length < self._stop else _AT_ONCE
        count, branches = min(sequence.make_room(left), left, _AT_ONCE), sequence.branches
        tokens = sequence.length + torch.arange(count, device="cpu")
        alone = all(store.fork in (None, self.start - 1) for store in sequence.stores)
        routes = (_route(sequence, store, tokens, self._blocks, alone) for store in sequence.stores)
        self._routes = [_aligned(route) for route in to_device(tuple(routes), self._device)]
        tokens, position = tokens.to(self._device), self.position
        positions = position + (tokens - self.start).view(-1, *[1] * position.ndim).to(position)
        self._positions = positions.repeat_interleave(branches, dim=-1)
        self._offsets = tokens[:, None] - torch.arange(branches, device=self._device)
        self.planned = range(sequence.length, sequence.length + count)


def _aligned(route: Route) -> Route:
    """Start each step's rows at a multiple of 16 bytes, or Triton would compile two kernels."""
    rows, size = route.plan.rows, route.plan.rows[0].numel()
    padded = torch.nn.functional.pad(rows.flatten(1), (0, -size % 4))
    return route._replace(plan=route.plan._replace(rows=padded[:, :size].view(rows.shape)))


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
