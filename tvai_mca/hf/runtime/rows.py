"""The decoder's per-token inputs, which we cut, join and copy together."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """A *row* is one token's way through the decoder.

    inputs: by keyword, each (B, L, ...): token ids or embeddings, and any of the family's own.
    position_ids: (B, L), or (axes, B, L).
    """

    inputs: dict[str, Tensor]
    position_ids: Tensor

    @classmethod
    def pop(cls, keywords: dict[str, Any], extras: Iterable[str], position_ids: Tensor) -> "Rows":
        given = {name: keywords.pop(name, None) for name in ("input_ids", "inputs_embeds", *extras)}
        return cls({name: x for name, x in given.items() if x is not None}, position_ids)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        """Apply a function of (B, L, ...) to every input."""
        ids, inputs = self.position_ids, {name: change(x) for name, x in self.inputs.items()}
        return Rows(
            inputs, change(ids) if ids.ndim == 2 else change(ids.movedim(0, 2)).movedim(2, 0)
        )

    def cut(self, start: int, stop: int | None = None) -> "Rows":
        return self.map(lambda x: x[:, start:stop])

    def take(self, index: Tensor) -> "Rows":
        """The rows at `index`, (B, m)."""
        return self.map(lambda x: take(x, index))

    def pair(self, other: "Rows") -> "Rows":
        inputs = {name: pair(x, other.inputs[name]) for name, x in self.inputs.items()}
        ids = self.position_ids
        return Rows(inputs, pair(ids, other.position_ids, dim=ids.ndim - 2))

    def join(self, later: "Rows", embed: Callable[[Tensor], Tensor]) -> "Rows":
        """An input that only one of the two has is zero in the other."""
        both = [self.inputs, later.inputs]
        if ("input_ids" in both[0]) != ("input_ids" in both[1]):
            both = [_embedded(inputs, embed) for inputs in both]
        ids = [self.position_ids, later.position_ids]
        joined = {}
        for name, like in (both[0] | both[1]).items():
            parts = [
                own[name].to(like)
                if name in own
                else like.new_zeros(*at.shape[-2:], *like.shape[2:])
                for own, at in zip(both, ids, strict=True)
            ]
            joined[name] = torch.cat(parts, dim=1)
        if axes := [len(own) for own in ids if own.ndim == 3]:  # a leading extra one serves masks
            ids = [own.expand(axes[0], -1, -1) if own.ndim == 2 else own for own in ids]
            ids = [own[-min(axes) :] for own in ids]
        return Rows(joined, torch.cat(ids, dim=-1))


def take(x: Tensor, index: Tensor) -> Tensor:
    """From (B, L, ...), the tokens at `index`, (B, m)."""
    return x[torch.arange(len(x), device=x.device)[:, None], index.to(x.device)]


def pair(even: Tensor, odd: Tensor, dim: int = 0) -> Tensor:
    """Entry b of each becomes entry 2b and 2b + 1 of one batch."""
    return torch.stack([even, odd], dim=dim + 1).flatten(dim, dim + 1)


def _embedded(inputs: dict[str, Tensor], embed: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    rest = {name: x for name, x in inputs.items() if name != "input_ids"}
    return rest | {"inputs_embeds": embed(inputs["input_ids"])} if "input_ids" in inputs else rest
