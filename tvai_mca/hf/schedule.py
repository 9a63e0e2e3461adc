"""One call of `generate`: its decode steps, planned ahead so that a step launches nothing."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.cache import commit, slack
from tvai_mca.hf.contrast import Contrast
from tvai_mca.hf.history import History
from tvai_mca.hf.reader import Source
from tvai_mca.hf.rows import Rows
from tvai_mca.hf.settings import NAME, Settings
from tvai_mca.hf.step import Step
from tvai_mca.plan import Plan, make_rows

_STEPS_AT_ONCE = 256
# A compiled step is specialised on the tail's size, so like requests should share one.
_TAIL_UNIT = 64


class Generation:
    """The state of one call, passed along in `generate`'s keywords so that calls share nothing.

    `prompt_length` is 0 unless the prefill comes in chunks. `budget` is the most decode steps.
    """

    def __init__(self, source: Source, settings: Settings, prompt_length: int, budget: int) -> None:
        self.source, self.settings = source, settings
        self.prompt_length, self.budget = prompt_length, budget
        self.contrast: Contrast | None = None
        self.started = False
        self.restart_length: int | None = None
        self._input_ids: Tensor | None = None

    def start(self, prefill: Step, history: History, last_position: Tensor) -> None:
        """Take over from the pass that ends the prompt, before it writes to the cache."""
        assert prefill.layers is not None
        self.started, self.contrast = True, prefill.contrast
        self._prefill, self._history, self._layers = prefill, history, prefill.layers
        self._prompt = history.tokens.length
        self._n_twins = 0 if prefill.twins is None else prefill.twins.shape[1]
        self._position = last_position + 1
        if history.scheme != "raster":  # the largest position so far, plus one
            after = history.tokens.resize(self._prompt + 1).positions()[:, -1:]
            self._position = after.to(last_position.device)
        self._reserved, self._taken = self._prompt, 0
        self._reserve(at_least=0)
        for layer in self._layers:
            layer.generated_from = (self._prompt, self._n_twins)[: 1 + (self._n_twins > 0)]
        self._steps = self._schedule()

    def next_step(self, input_ids: Tensor) -> tuple[Step, Tensor]:
        """The step for the last of `input_ids`, and its position ids."""
        if input_ids.shape[1] == self.restart_length:
            raise ValueError(
                f"this model changes its RoPE at {self.restart_length} tokens and reads everything "
                f"again, which {NAME} cannot do within one call of generate; lower max_new_tokens"
            )
        step, position_ids = next(self._steps)
        if not self._taken:
            self._given = input_ids.shape[1] - 1  # none, for a prompt of embeddings
        self._input_ids, self._taken = input_ids, self._taken + 1
        commit(self._layers, self._prompt + self._taken)
        return step, position_ids

    def finish(self, embed: Any, output: Any) -> None:
        """Leave the cache ready for another turn. Without an `output` the call was interrupted."""
        if not self.started:
            return
        if self._taken and output is None:  # the last step may not have been stored
            commit(self._layers, self._prompt + self._taken - 1)
        elif self._taken and self._prefill.observer is not None:
            # Where `generate` checks late whether to stop, it takes a step too many and drops it.
            sequences = getattr(output, "sequences", output)
            self._prefill.observer.end(new_tokens=sequences.shape[1] - self._given)
        for layer in self._layers:
            layer.generated_from = ()
        self._steps = iter(())  # the generator refers to us, which would delay freeing the cache
        rows = self._history.boosted_rows
        if rows is not None and self._input_ids is not None:
            with torch.no_grad():
                embeds = embed(self._input_ids[:, -self._taken :].to(rows.embeds.device))
            steps = torch.arange(self._taken, device=self._position.device)
            rows = rows.join(Rows(embeds.to(rows.embeds), self._position + steps))
            self._layers[0].history = dataclasses.replace(self._history, boosted_rows=rows)

    def _reserve(self, at_least: int) -> None:
        """Reserve further tokens: all that are left in a static cache, else a share of them."""
        left, share = self._prompt + self.budget - self._reserved, slack(self._reserved)
        static = self._layers[0].is_compileable
        self._reserved += max(at_least, left if static else min(left, share))
        tail = self._n_twins and self._n_twins + self._reserved - self._prompt
        for layer in self._layers:
            layer.reserve(self._reserved, -(-tail // _TAIL_UNIT) * _TAIL_UNIT)

    def _schedule(self) -> Iterator[tuple[Step, Tensor]]:
        prefill, start = self._prefill, self._prompt
        device = prefill.plans[0].rows.device
        while True:
            if start == self._reserved:
                self._reserve(at_least=1 if start < self._prompt + self.budget else slack(start))
            stop = min(self._reserved, start + _STEPS_AT_ONCE)
            index = torch.arange(start, stop, device="cpu")
            full, windowed = (plan and plan.to(device) for plan in self._plans(index))
            in_tail = self._layers[0].capacity + self._n_twins + index - self._prompt
            slots = torch.stack([index, in_tail] if self._n_twins else [index], dim=1).to(device)
            taken = (index - self._prompt).to(device).view(-1, *[1] * self._position.ndim)
            positions = (self._position + taken).repeat_interleave(slots.shape[1], dim=-1)
            for i in range(stop - start):
                plans = _at(full, i), windowed and _at(windowed, i)
                step = Step(plans, prefill.gains, prefill.window, prefill.backend)
                step.cache, step.layers, step.sliding = prefill.cache, self._layers, prefill.sliding
                step.slots, step.contrast, step.observer = slots[i], self.contrast, prefill.observer
                yield step, positions[i]
            start = stop

    def _plans(self, index: Tensor) -> Any:
        """Plans whose rows are (step, B, PLANES, branch)."""
        window, capacity = self._prefill.window, self._layers[0].capacity
        tokens = self._history.tokens.resize(capacity)
        if self._n_twins <= 1 and (window is None or window >= capacity):
            tokens = tokens.in_raster_order()  # every key is visible, so spare the gather
        queries = index.expand(len(tokens.ids), -1)
        plans = tokens.plans(queries, queries >= 0, self._history.labels, window)
        return tuple(plan and self._by_step(plan) for plan in plans)

    def _by_step(self, plan: Plan) -> Plan:
        """Generated tokens are in order already, so the plan's query order says nothing."""
        start, stop, boosted, _ = plan.rows.unbind(dim=1)
        branches = [plan.rows]
        if self._n_twins:
            fork = torch.tensor(self._prompt - self._n_twins, device="cpu")
            branches = [make_rows(start, stop, 0 * boosted), make_rows(start, stop, boosted, fork)]
        rows = torch.stack(branches, dim=3).permute(2, 0, 1, 3).contiguous()
        return Plan(rows, None, plan.key_order, plan.labels)


def _at(plan: Plan, step: int) -> Plan:
    return Plan(plan.rows[step], None, plan.key_order, plan.labels)
