"""A decode step's plan by key: an additive mask, and each key's label.

Keys stay where they are, and these small arrays move to them. They are built a little wider than
a step needs, so that the next steps, whose rows only reach further, cut theirs from the same ones.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvai_mca.chunked.masks import write_out
from tvai_mca.chunked.segments import Labels
from tvai_mca.plan import MAX_KEYS, START, STOP, Plan

_WIDTH_UNIT = 64

_Row = tuple[int, int, int, int]  # the planes of `Plan.rows`, and the fork


class Columns(NamedTuple):
    """No row sees a key outside `keys`."""

    keys: slice
    width: int
    mask: Tensor | None  # (B, 1, Lq, keys)
    labels: Labels | None  # (B, 1, Lq, width); 0 in rows that are not boosted
    blind: Tensor | None  # (B, 1, Lq, 1)
    unseen: Tensor | None  # (B, 1, width, 1): keys that no row sees

    def cut(self, x: Tensor) -> Tensor:
        """The part for `keys` of a tensor that is `width` wide."""
        first, last = self.keys.start, self.keys.stop
        return x if last - first == self.width else x.narrow(3, first, last - first)


# A model's layers share a few plans. This is replaced whole, so threads can only cause a rebuild.
_latest: tuple[tuple[Plan, Columns], ...] = ()


def columns_of(plan: Plan) -> Columns:
    global _latest
    for known, columns in _latest:
        if known is plan:
            return columns
    columns = _read(plan)
    _latest = ((plan, columns), *_latest[:2])
    return columns


def _read(plan: Plan) -> Columns:
    """This runs at every step, on so few numbers that Python beats calls to PyTorch."""
    entries = plan.rows_by_query().tolist()
    forks = [MAX_KEYS] * len(entries) if plan.forks is None else plan.forks.tolist()
    rows = [
        (start, stop, boosted, fork)
        for planes, fork in zip(entries, forks, strict=True)
        for start, stop, boosted in zip(*planes, strict=True)
    ]
    last = max(1, max(row[STOP] for row in rows))
    if plan.key_order is None:
        first, order = min(last - 1, min(rows)[START]), None
        width = last + -last % _WIDTH_UNIT
        width = width if plan.labels is None else min(width, plan.labels.shape[1])
        rows = [_stretched(row, first, last, width) for row in rows]
    else:
        keys = plan.key_order.int().cpu().numpy()
        first, last = 0, int(keys[:, :last].max()) + 1
        width, order = keys.shape[1], keys.tobytes()
    labels = None if plan.labels is None else plan.labels.int().cpu().numpy()[:, :width].tobytes()
    tensors = _tensors(len(entries), width, tuple(rows), order, labels, plan.rows.device)
    mask = None if tensors[0] is None else tensors[0].narrow(3, first, last - first)
    return Columns(slice(first, last), width, mask, *tensors[1:])


def _stretched(row: _Row, first: int, last: int, width: int) -> _Row:
    """A row that sees the same from `first` to `last`, and stays the same from step to step."""
    start, stop, boosted, fork = row
    if start >= stop:
        return row
    if stop == last or fork <= stop == last - 1:  # in which case the last key is the other branch's
        stop = width if last <= fork else width + (width - stop) % 2
    return 0 if start == first else start, stop, boosted, fork


@functools.lru_cache(maxsize=4)
def _tensors(
    batch: int,
    width: int,
    rows: tuple[_Row, ...],
    key_order: bytes | None,
    labels: bytes | None,
    device: torch.device,
) -> tuple[Tensor | None, Labels | None, Tensor | None, Tensor | None]:
    """The last fields of `Columns`. They are kept by value, so no edit can leave them stale."""

    def table(content: bytes) -> np.ndarray:
        return np.frombuffer(content, np.int32).reshape(batch, 1, 1, width)

    start, stop, boosted, fork = np.array(rows).T.reshape(4, batch, 1, -1, 1)
    slots = np.arange(width)[None, None, None] if key_order is None else table(key_order).argsort()
    by_key = None
    if labels is not None:
        own = boosted * np.take_along_axis(table(labels), slots, axis=3)
        by_key = Labels(torch.from_numpy(own).to(device))
    mask, blind, unseen = write_out(start, stop, fork, slots, device)
    return mask, by_key, blind, unseen
