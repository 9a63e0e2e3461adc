"""From a value for each segment to a value for each key, and back."""

import torch
from torch import Tensor

from tvai_mca.plan import by_head

# Up to this many segments, their one-hot form is small, and one product with it beats a gather.
_FEW = 16
# Spread tables are kept up to this many elements in all, which is room for a small model's layers.
_KEPT = 2**20


class Labels:
    """Each key's segment, (B, 1, rows, keys), counted from 1; 0 if it has none."""

    def __init__(self, labels: Tensor) -> None:
        self.index = labels.long()
        self._one_hots: dict[tuple[int, torch.dtype], Tensor] = {}
        self._known: dict[tuple[object, ...], Tensor] = {}
        self._room = _KEPT

    def spread(self, table: Tensor) -> Tensor:
        """Look each key up in a `Call`'s gains or biases: (B, H or 1, rows, keys)."""
        if not table.is_cpu:
            return self._spread(table)
        # Every step comes with the same tables, which cost less to compare than to spread.
        values = table.shape, (table.detach() if table.requires_grad else table).numpy().tobytes()
        if (by_key := self._known.get(values)) is None:
            if self._room < 0:
                self._known, self._room = {}, _KEPT
            by_key = self._known[values] = self._spread(table)
            self._room -= by_key.numel()
        return by_key

    def _spread(self, table: Tensor) -> Tensor:
        table, (batch, _, n_rows, n_keys) = by_head(table), self.index.shape
        entries, heads, count = table.shape
        if entries < batch:
            table = table.expand(batch, -1, -1)
        if count > _FEW:
            index = self.index.flatten(2).expand(-1, heads, -1)
            values = torch.constant_pad_nd(table, (1, 0)).gather(2, index)
        else:
            if (kind := (count, table.dtype)) not in self._one_hots:
                self._one_hots[kind] = self._one_hot(0, count, table.dtype)
            values = table.bmm(self._one_hots[kind])
        return values.view(batch, heads, n_rows, n_keys)

    def collect(self, per_key: Tensor, count: int) -> Tensor:
        """Sum (B, H, n, keys) into `count` segments, (B, H, n, S), by labels with one row.

        These are products too, because on a GPU `scatter_add` sums in no fixed order.
        """
        flat = per_key.flatten(1, 2)
        sums = [
            flat.bmm(self._one_hot(first, min(first + _FEW, count), flat.dtype).mT)
            for first in range(0, count, _FEW)
        ]
        return torch.cat(sums, dim=2).unflatten(1, per_key.shape[1:3])

    def _one_hot(self, first: int, stop: int, dtype: torch.dtype) -> Tensor:
        """(B, stop - first, rows × keys): 1 where a key lies in one of these segments."""
        labels = torch.arange(first + 1, stop + 1, device=self.index.device)
        return (self.index.flatten(2) == labels[:, None]).to(dtype)
