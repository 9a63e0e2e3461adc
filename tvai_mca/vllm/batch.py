"""From the requests that a step runs to the operator's tables, built once for all layers.

A request has a *seat*, which is its entry in every table, the block table included. It is planned
when it takes that seat, so a step only picks rows from those plans and uploads them in one copy.
The twins are extra rows of the model's batch, after vLLM's own:

    batch     | a9 | b4  b5 | c7 | a9' c7' | padding      a and c contrast, and b is a chunk
    plan      | a9  a9' | c7  c7' | b4  b5 |              each request's rows, decode steps first
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvai_mca.method.boosts import layer_boosts
from tvai_mca.method.settings import Settings
from tvai_mca.plan import MAX_KEYS, PLANES, STOP, Fork, Pages, Plan, Window, spread, unspread
from tvai_mca.vllm.service import Prompt, Service

_PLANNED_AHEAD = 256


class Work(NamedTuple):
    """What the scheduler gives each request in a step, in the batch's order.

    done, counts: its tokens that are in the cache, and those that run now.
    """

    seats: np.ndarray
    done: np.ndarray
    counts: np.ndarray
    prefilling: np.ndarray


class Step(NamedTuple):
    """One pass of the model. The int32 tensors are views of one buffer, which a graph can hold.

    plans: by sliding window.
    columns: (rows,), where each row's key goes among its request's.
    positions: (rows,), for MCA's RoPE.
    twinned: (twins,), the row whose input each twin takes.
    contrasts: (3, n), for each request that contrasts in this step: its place in the batch, its
        last twin's row, and its seat.
    """

    plans: dict[int | None, Plan]
    pages: Pages
    columns: Tensor
    positions: Tensor
    twinned: Tensor
    contrasts: Tensor


class Seats:
    """`heads` are this process's query heads. `size` is the seats, and the keys that each holds."""

    def __init__(
        self,
        service: Service,
        windows: Sequence[int | None],
        heads: range,
        size: tuple[int, int],
        most_rows: int,
        device: torch.device,
    ) -> None:
        self.service, self.windows, self.heads, self.device = service, windows, heads, device
        (n_seats, self.most_keys), mca = size, service.settings.mca
        self._prompts: dict[int, Prompt] = {}
        self._forks = np.zeros(n_seats, np.int64)
        # For each column of a seat: its position, and then its row of the plan under each window.
        self._no_rows = np.zeros((0, 1 + len(windows) * PLANES), np.int32)
        self._planned = [self._no_rows] * n_seats

        zeros = functools.partial(torch.zeros, device=device, dtype=torch.int32)
        self._tables = Plan(
            zeros(0),
            None,
            zeros(size) if mca else None,
            zeros(size, dtype=torch.uint8),
            zeros(n_seats),
        )
        shape = (2, service.size.depth, n_seats, len(heads), 3)
        self._boosts = zeros(shape, dtype=torch.float32)
        self.gains, self.biases = (table.unbind() for table in self._boosts)  # by layer
        self.contrast = zeros((2, n_seats), dtype=torch.float32)  # γ and the cut-off
        self._buffer = zeros((PLANES * len(windows) + 9) * (most_rows + 4))
        self._on_device = functools.lru_cache(64)(self._upload_settings)

    def admit(self, seat: int, prompt: Prompt) -> None:
        self._prompts[seat], self._forks[seat] = prompt, prompt.fork
        self._boosts[:, :, seat], self.contrast[:, seat] = self._on_device(prompt.settings)
        assert self._tables.forks is not None
        self._tables.forks[seat].fill_(prompt.fork)
        self._plan(seat, prompt.tokens.length)

    def count_twins(self, work: Work) -> int:
        first, stop = self._column_range(work)
        return int((stop - first - work.counts).sum())

    def step(self, work: Work, table: Tensor, padding: int = 0) -> Step:
        """Plan a step, with `padding` more rows that do nothing, as a captured graph has them."""
        first, stop = self._column_range(work)
        order = np.argsort(work.prefilling, kind="stable")
        ranges = (x[order].tolist() for x in (work.seats, first, stop))
        planned = np.concatenate([self._no_rows, *map(self._rows, *ranges)]).T
        widths = (stop - first)[order]
        starts = np.append(0, widths.cumsum())
        request = order.repeat(widths)
        seat = work.seats[request]
        column = np.arange(starts[-1]) + (first[order] - starts[:-1]).repeat(widths)
        token, twin = unspread(column, self._forks[seat])

        n_tokens, n_rows = int(work.counts.sum()), len(column) + padding
        query = token + (work.counts.cumsum() - work.counts - work.done)[request]
        twinned = query[twin]
        query[twin] = np.arange(n_tokens, len(column))
        columns, positions = np.full(n_rows, -1), np.zeros(n_rows, np.int32)
        columns[query], positions[query] = column, planned[0]
        last = starts[1:] - 1
        last = last[twin[last]]
        contrasts = np.stack([request[last], query[last], seat[last]])

        rows = planned[1:].reshape(len(self.windows), PLANES, len(column))
        if self.service.settings.mca:  # rows with like ranges share a tile
            by_stop = np.lexsort((rows[0, STOP], np.arange(len(order)).repeat(widths)))
            rows, query = rows[:, :, by_stop], query[by_stop]
        idle = np.arange(len(column), n_rows)
        entries, first_rows, query_order, *uploaded = self._upload(
            np.pad(work.seats[order], (0, padding)),
            np.append(starts, idle + 1),
            np.append(query, idle)[None],
            *np.pad(rows, ((0, 0), (0, 0), (0, padding)))[:, None],
            columns,
            positions,
            twinned,
            contrasts,
        )
        n_steps = len(order) - int(work.prefilling.sum())
        step_rows = int(widths[:n_steps].sum())
        most_keys = int(stop.max()) if len(stop) else self.most_keys
        pages = Pages(table, entries, first_rows, n_steps + padding, step_rows + padding, most_keys)
        plans = {
            window: self._tables._replace(rows=own, query_order=query_order)
            for window, own in zip(self.windows, uploaded, strict=False)
        }
        return Step(plans, pages, *uploaded[len(plans) :])

    def _column_range(self, work: Work) -> tuple[np.ndarray, np.ndarray]:
        forks = self._forks[work.seats]
        return spread(work.done, forks), spread(work.done + work.counts, forks)

    def _rows(self, seat: int, first: int, stop: int) -> np.ndarray:
        if stop > len(self._planned[seat]):
            self._plan(seat, unspread(stop, self._prompts[seat].fork)[0])
        return self._planned[seat][first:stop]

    def _plan(self, seat: int, length: int) -> None:
        """Plan a row for every column of the first `length` tokens, and of some more."""
        prompt = self._prompts[seat]
        ahead = max(_PLANNED_AHEAD, length // 4)
        length = min(length + ahead, unspread(self.most_keys, prompt.fork)[0])
        tokens, n_columns = prompt.tokens.resize(length), spread(length, prompt.fork)
        keys = tokens.keys(self.service.labels(prompt))
        queries, twins = unspread(torch.arange(n_columns, device="cpu")[None], prompt.fork)
        fork, boosted = None, queries >= prompt.tokens.length - 1
        if prompt.fork < MAX_KEYS:
            fork, boosted = Fork(prompt.fork, twins), twins
        sort = self._tables.key_order is not None
        planes = [tokens.positions().gather(1, queries)]
        for size in self.windows:
            window = None if size is None else Window(size)
            plan = keys.plan(boosted, sort=sort, queries=queries, window=window, fork=fork)
            planes.append(plan.rows_by_query()[0])
        self._planned[seat] = torch.cat(planes).int().T.contiguous().numpy()
        for name in ("key_order", "labels"):
            table, own = getattr(self._tables, name), getattr(plan, name)
            if table is not None:
                table[seat, :n_columns].copy_(self._staged(own[0].to(table.dtype)), True)

    def _upload_settings(self, settings: Settings) -> list[Tensor]:
        """A seat's part of the gains and biases, and of `contrast`."""
        size, cpu = self.service.size, torch.device("cpu")
        boosts = torch.zeros(2, *size, 3, device=cpu)
        for layer, boost in enumerate(layer_boosts(settings, size.depth, cpu)):
            for table, values in zip(boosts, boost, strict=True):
                table[layer] = 0 if values is None else values
        own = boosts[:, :, self.heads.start : self.heads.stop].contiguous()
        contrast = torch.tensor([settings.gamma, settings.cutoff], device=cpu)
        return [self._staged(x).to(self.device, non_blocking=True) for x in (own, contrast)]

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """Each array starts on 16 bytes, since Triton compiles anew for another alignment."""
        offsets = np.cumsum([0, *(-(-x.size // 4) * 4 for x in arrays)]).tolist()
        packed = np.zeros(offsets[-1], np.int32)
        for x, offset in zip(arrays, offsets, strict=False):
            packed[offset : offset + x.size] = x.ravel()
        self._buffer[: len(packed)].copy_(self._staged(torch.from_numpy(packed)), True)
        pairs = zip(arrays, offsets, strict=False)
        return [self._buffer[offset : offset + x.size].view(x.shape) for x, offset in pairs]

    def _staged(self, x: Tensor) -> Tensor:
        """Only a copy from pinned memory does not make the host wait."""
        return x.pin_memory() if self.device.type == "cuda" else x
