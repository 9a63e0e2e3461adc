"""Moving the tokens of a (B, H, L, D) tensor into a plan's order, and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.chunked import fused


class Order(NamedTuple):
    """The token in each place, and the place of each token. Both are int64 (L,)."""

    tokens: Tensor
    places: Tensor

    @classmethod
    def of(cls, tokens: Tensor) -> "Order":
        return cls(tokens.long(), tokens.argsort())


def sort(x: Tensor, order: Order | None) -> Tensor:
    """The result is one that the fused kernels can read."""
    if order is None:
        return fused.readable(x)
    batch, heads, _, dim = x.shape
    out = x.new_empty(batch, len(order.tokens), heads, dim).transpose(1, 2)
    _select(x, order.tokens, out)
    return out


def unsort(x: Tensor, order: Order | None, out: Tensor) -> None:
    if order is None:
        out.copy_(x)
    else:
        _select(x.to(out.dtype), order.places, out)


def _select(x: Tensor, tokens: Tensor, out: Tensor) -> None:
    """On a CPU, this form copies each token whole, in half the time that `index_copy_` takes."""
    if x.is_cpu:
        torch.index_select(x.detach(), 2, tokens, out=out)
    else:
        out.copy_(x.index_select(2, tokens))
