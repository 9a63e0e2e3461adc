"""A call on a CPU that fits in one block: the whole batch at once, with tokens where they lie.

Sorting and cutting them would cost more than the hidden scores that it spares.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvai_mca.chunked import fused
from tvai_mca.chunked.blocks import CPU
from tvai_mca.chunked.masks import masks_of
from tvai_mca.chunked.pieces import laid_out_as
from tvai_mca.plan import Backward, Call

# No taller than a longer call's blocks, so that memory stays linear in the length.
_KEYS = CPU.masked
# The most elements in q, since a call is not cut into pieces here.
_ELEMENTS = 2**23


def suits(call: Call) -> bool:
    plain = call.n_segments == 0 and call.softcap is None and call.cos is None
    return plain and call.q.is_cpu and call.k.shape[2] <= _KEYS and call.q.numel() <= _ELEMENTS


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
