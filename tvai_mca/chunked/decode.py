"""A few queries. Keys stay where they are, and the small mask and the labels move to them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tvai_mca.chunked import dense
from tvai_mca.chunked.pieces import WHOLE, Piece, pieces, rotated_inputs
from tvai_mca.chunked.segments import Labels
from tvai_mca.plan import Call, Plan, in_branch

# Keys are widened or rotated this many elements at a time, which a CPU's cache can hold.
_PIECE = 2**21


class _Columns(NamedTuple):
    """A plan by key, for the first `n_keys` keys."""

    plan: Plan
    n_keys: int
    mask: Tensor | None  # (B, 1, Lq, columns)
    labels: Labels | None  # (B, 1, Lq, columns); 0 in rows that are not boosted
    blind: Tensor | None  # (B, 1, Lq, 1)
    unseen: Tensor | None  # (B, 1, n_keys, 1): keys that no row sees


# A model's layers share a plan. This is replaced whole, so threads can only cause a rebuild.
_latest: _Columns | None = None


def forward(call: Call, sums: Tensor | None) -> Tensor:
    global _latest
    columns = _latest
    if columns is None or columns.plan is not call.plan:
        columns = _latest = _by_key(call.plan)
    out = _decode(call, columns, sums, None)
    # A NaN or an infinity in a masked key gets past an additive mask. Zeroing those keys means
    # copying them all, so do it only once the output shows the need.
    if columns.unseen is not None and math.isnan(out.sum()):
        out = _decode(call, columns, sums, columns.unseen)
    return out


def _decode(call: Call, columns: _Columns, sums: Tensor | None, zeroed: Tensor | None) -> Tensor:
    _, n_keys, mask, labels, blind, _ = columns
    batch, kv_heads, room, dim = call.k.shape
    gain = bias = None
    if labels is not None:
        gain, bias = labels.spread(call.gains), labels.spread(call.biases)
    # PyTorch's fused kernel is the faster one in float32 only, and has no boost or cap.
    fused = gain is None and bias is None and call.softcap is None
    fused = fused and call.q.dtype == torch.float32 and sums is None and blind is None

    def attend(piece: Piece) -> Tensor:
        q, k, v = rotated_inputs(call, piece)
        if n_keys < room:
            k, v = k.narrow(2, 0, n_keys), v.narrow(2, 0, n_keys)
        if zeroed is not None:
            k, v = (x.masked_fill(piece.of_entries(zeroed), 0) for x in (k, v))
        scoring = dense.Scoring(call.scale, call.softcap, *piece.of_scores(gain, bias, mask))
        if fused:
            return sdpa(q, k, v, scoring.mask, scale=call.scale, enable_gqa=True)
        result, weights = dense.forward(q, k, v, scoring)
        if sums is not None and labels is not None:
            weights = weights.view(*q.shape[:3], -1).float()
            index = piece.of_entries(labels.index).expand_as(weights)
            piece.of_queries(sums).zero_().scatter_add_(3, index, weights)
        return result

    copies = call.q.element_size() < 4 or call.cos is not None or zeroed is not None
    limit = _PIECE // (n_keys * dim) if copies else batch * kv_heads
    if limit >= batch * kv_heads and call.q.is_contiguous():  # the result is laid out as q is
        out = attend(WHOLE).to(call.q.dtype).contiguous()
    else:
        out = torch.empty_like(call.q)
        for piece in pieces(call, range(batch), limit):
            piece.of_queries(out).copy_(attend(piece))
    return out if blind is None else out.masked_fill_(blind, 0)


def _by_key(plan: Plan) -> _Columns:
    start, stop, boosted = plan.rows_by_query()[..., None].unbind(dim=1)
    n_keys = max(1, int(stop.max()))
    if plan.key_order is None:
        slots = torch.arange(n_keys, device=stop.device).expand(len(stop), -1)
    else:
        n_keys = int(plan.key_order[:, :n_keys].max()) + 1
        slots = plan.key_order.argsort()[:, :n_keys]
    sees = (start <= slots[:, None]) & (slots[:, None] < stop)
    if plan.forks is not None:
        sees &= in_branch(slots[:, None], stop, plan.forks[:, None, None])
    mask = None if sees.all() else torch.where(sees, 0.0, -torch.inf)[:, None]
    labels = None
    if plan.labels is not None:
        labels = Labels((boosted * plan.labels.gather(1, slots)[:, None])[:, None])
    blind, unseen = (start >= stop)[:, None], ~sees.any(dim=1)[:, None, :, None]
    return _Columns(plan, n_keys, mask, labels, *(x if x.any() else None for x in (blind, unseen)))
