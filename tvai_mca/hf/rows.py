"""The decoder's per-token inputs, which we cut, join and copy together."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """`embeds` are (B, L, width). `position_ids` are (B, L), or (3, B, L) with several axes."""

    embeds: Tensor
    position_ids: Tensor

    def cut(self, start: int, stop: int | None = None) -> "Rows":
        return Rows(self.embeds[:, start:stop], self.position_ids[..., start:stop])

    def join(self, later: "Rows") -> "Rows":
        return Rows(
            torch.cat([self.embeds, later.embeds], dim=1),
            torch.cat([self.position_ids, later.position_ids], dim=-1),
        )

    def take(self, index: Tensor) -> "Rows":
        """The tokens at `index`, (B, m)."""
        ids, index = self.position_ids, index.to(self.embeds.device)
        return Rows(take(self.embeds, index), ids.gather(-1, index.expand(*ids.shape[:-1], -1)))

    def select(self, entries: Tensor) -> "Rows":
        """These batch entries."""
        entries = entries.to(self.embeds.device)
        return Rows(self.embeds[entries], self.position_ids[..., entries, :])


def take(x: Tensor, index: Tensor) -> Tensor:
    """The tokens at `index`, (B, m), of (B, L, width)."""
    return x.gather(1, spread(index, x))


def spread(index: Tensor, x: Tensor) -> Tensor:
    return index.to(x.device)[..., None].expand(-1, -1, x.shape[2])
