"""From a value for each segment to a value for each key, and back. Label 0 is in no segment."""

import torch
from torch import Tensor

from tvai_mca.plan import by_head

_SEGMENTS_AT_ONCE = 64


def spread(table: Tensor | None, labels: Tensor) -> Tensor | None:
    """Look up int64 `labels`, (B, 1, rows, keys), in a `Call`'s table: (B, H or 1, rows, keys)."""
    if table is None:
        return None
    padded = torch.constant_pad_nd(table, (1, 0))
    if table.ndim == 1:
        return padded.take(labels)
    batch, _, n_rows, _ = labels.shape
    padded = by_head(padded)[:, :, None].expand(batch, -1, n_rows, -1)
    return padded.gather(3, labels.expand(-1, padded.shape[1], -1, -1))


def collect(per_key: Tensor, labels: Tensor, n_segments: int) -> Tensor:
    """Sum (B, H, n, keys) by `labels`, (B, keys), into (B, H, n, S).

    It multiplies by ones and zeros, since on a GPU `scatter_add` sums in no fixed order.
    """
    groups = torch.arange(1, n_segments + 1, device=labels.device).split(_SEGMENTS_AT_ONCE)
    flat = per_key.flatten(1, 2)
    sums = [flat.bmm((labels[..., None] == group).to(flat)) for group in groups]
    return torch.cat(sums, dim=2).unflatten(1, per_key.shape[1:3])
