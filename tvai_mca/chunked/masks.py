"""A plan written out as an additive mask, by query and by key."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvai_mca.plan import MAX_KEYS, PLANES, Plan, in_branch


class Masks(NamedTuple):
    """Each is None if it would mark nothing."""

    hidden: Tensor | None  # (B, 1, rows, keys): 0 or -inf, in float32
    blind: Tensor | None  # (B, 1, rows, 1): True for rows that see no key
    unseen: Tensor | None  # (B, 1, keys, 1): True for keys that no row sees


def write_out(
    start: np.ndarray, stop: np.ndarray, fork: np.ndarray, slots: np.ndarray, device: torch.device
) -> Masks:
    """From rows' numbers, (B, 1, rows, 1), and each key's slot, (B or 1, 1, 1, keys)."""
    sees = (start <= slots) & (slots < stop)
    if fork.min() < MAX_KEYS:
        sees &= in_branch(slots, stop, fork)
    hidden = np.where(sees, np.float32(0), np.float32(-np.inf))
    arrays = hidden, start >= stop, np.expand_dims(~sees.any(axis=2), 3)
    return Masks._make(torch.from_numpy(x).to(device) if x.any() else None for x in arrays)


def masks_of(plan: Plan, n_keys: int) -> Masks:
    """For a plan on a CPU. A model's layers share the result, as do their backward passes."""
    tables = plan.rows, plan.query_order, plan.key_order, plan.forks
    contents = (None if x is None else x.int().numpy().tobytes() for x in tables)
    return _masks_of(len(plan.rows), n_keys, *contents)


@functools.lru_cache(maxsize=2)
def _masks_of(batch: int, n_keys: int, *contents: bytes | None) -> Masks:
    rows, query_order, key_order, forks = (
        None if x is None else np.frombuffer(x, np.int32).reshape(batch, 1, 1, -1) for x in contents
    )
    assert rows is not None
    rows = rows.reshape(batch, 1, PLANES, -1)
    if query_order is not None:  # `rows_by_query` would sort at every call, outside the cache
        rows = np.take_along_axis(rows, query_order.argsort(), axis=3)
    start, stop, _ = np.split(rows.swapaxes(2, 3), PLANES, axis=3)
    slots = np.tile(np.arange(n_keys, dtype=np.int32), (batch, 1, 1, 1))
    if key_order is not None:
        slots[..., : key_order.shape[3]] = key_order[..., :n_keys].argsort()
    fork = np.array(MAX_KEYS) if forks is None else forks
    return write_out(start, stop, fork, slots, torch.device("cpu"))
