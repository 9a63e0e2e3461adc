"""A short call on a CPU, as one masked tile for the whole batch, with its tokens where they lie.

Sorting them and cutting blocks would cost more than the hidden scores that it spares.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvai_mca.chunked import fused
from tvai_mca.chunked.masks import masks_of
from tvai_mca.chunked.pieces import laid_out_as
from tvai_mca.plan import Backward, Call

# Blocks win from this many keys on, if nothing has to be sorted.
_KEYS = 160
# The most elements in q, since a call is not cut into pieces here.
_ELEMENTS = 2**23


def suits(call: Call) -> bool:
    q, (_, kv_heads, n_keys, _) = call.q, call.k.shape
    plain = call.n_segments == 0 and call.softcap is None and call.cos is None
    # Sorting copies k and v as well, and the heads of a group share that cost.
    copies = 1 if call.plan.key_order is None else 1 + 2 * kv_heads / q.shape[1]
    return plain and q.is_cpu and n_keys <= _KEYS * copies and q.numel() <= _ELEMENTS


def forward(call: Call, lse: Tensor | None) -> Tensor:
    """Return the output, and fill any `lse`, (B, H, Lq) in row order."""
    mask, blind, unseen = masks_of(call.plan, call.k.shape[2])
    run = functools.partial(fused.forward, mask=mask, causal=False, scale=call.scale)
    out, by_query = _past_padding(run, (call.q, call.k, call.v), (blind, unseen, unseen))
    if lse is not None:
        order = _order(call, lse)
        lse.copy_(by_query if order is None else by_query.gather(2, order))
    return laid_out_as(call.q, out)


def backward(call: Call, given: Backward) -> list[Tensor]:
    mask, blind, unseen = masks_of(call.plan, call.k.shape[2])
    lse, inputs = given.saved, (call.q, call.k, call.v)
    if (order := _order(call, lse)) is not None:
        lse = torch.empty_like(lse).scatter_(2, order, lse)

    def run(*tensors: Tensor) -> list[Tensor]:
        return fused.backward(*tensors, lse, mask=mask, causal=False, scale=call.scale)

    wide = [x.to(lse.dtype) for x in (given.d_out, *inputs, given.out)]
    gradients = _past_padding(run, wide, (blind, blind, unseen, unseen, None))
    return list(map(laid_out_as, inputs, gradients))


def _past_padding(
    run: Callable[..., Any], tensors: Sequence[Tensor], paddings: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """A NaN or an infinity gets past an additive mask, so zero the padding once one has shown."""
    results = run(*map(fused.readable, tensors))
    if any(x is not None for x in paddings) and any(math.isnan(x.sum()) for x in results):
        pairs = zip(tensors, paddings, strict=True)
        results = run(*(fused.readable(x if p is None else x.masked_fill(p, 0)) for x, p in pairs))
    return results


def _order(call: Call, lse: Tensor) -> Tensor | None:
    order = call.plan.query_order
    return None if order is None else order[:, None].long().expand_as(lse)
