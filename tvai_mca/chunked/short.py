"""A short call on a CPU, as one masked tile for the whole batch, with its tokens where they lie.

Sorting them and cutting blocks would cost more than the hidden scores that it spares.
"""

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
    q, k, v = _cleared(call.q, blind), _cleared(call.k, unseen), _cleared(call.v, unseen)
    out, by_query = fused.forward(q, k, v, mask, False, call.scale)
    if lse is not None and by_query is not None:
        order = _order(call, lse)
        lse.copy_(by_query if order is None else by_query.gather(2, order))
    return laid_out_as(call.q, out)


def backward(call: Call, given: Backward) -> list[Tensor]:
    mask, blind, unseen = masks_of(call.plan, call.k.shape[2])
    lse, inputs = given.saved, (call.q, call.k, call.v)
    if (order := _order(call, lse)) is not None:
        lse = torch.empty_like(lse).scatter_(2, order, lse)
    tensors = map(_cleared, (given.d_out, *inputs, given.out), (blind, blind, unseen, unseen, None))
    wide = (x.to(lse.dtype) for x in tensors)
    gradients = fused.backward(*wide, lse, mask=mask, causal=False, scale=call.scale)
    return list(map(laid_out_as, inputs, gradients))


def _cleared(x: Tensor, padding: Tensor | None) -> Tensor:
    """A NaN or an infinity in padding would get past an additive mask."""
    return fused.readable(x if padding is None else x.masked_fill(padding, 0))


def _order(call: Call, lse: Tensor) -> Tensor | None:
    order = call.plan.query_order
    return None if order is None else order[:, None].long().expand_as(lse)
