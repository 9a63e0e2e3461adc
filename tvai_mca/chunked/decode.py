"""A few queries, whose scores are written out against the keys where they lie."""

import math

import torch
from torch import Tensor

from tvai_mca.chunked import dense
from tvai_mca.chunked.columns import Columns, columns_of
from tvai_mca.chunked.pieces import pieces, rotated_inputs
from tvai_mca.plan import Call

# A piece has at most this many scores, and elements of keys that are widened or rotated, so that
# both stay in a CPU's cache.
_SCORES, _PIECE = 2**19, 2**21


def forward(call: Call, sums: Tensor | None) -> Tensor:
    columns = columns_of(call.plan)
    out = _decode(call, columns, sums, None)
    # A NaN or an infinity in a masked key gets past an additive mask. Zeroing those keys means
    # copying them all, so do it only once the output shows the need.
    if columns.unseen is not None and math.isnan(out.sum()):
        out = _decode(call, columns, sums, columns.unseen)
    return out


def _decode(call: Call, columns: Columns, sums: Tensor | None, zeroed: Tensor | None) -> Tensor:
    q, (keys, _, mask, labels, blind, _) = call.q, columns
    gain = bias = None
    if labels is not None and call.gains is not None:
        gain = columns.cut(labels.spread(call.gains))
    if labels is not None and call.biases is not None:
        bias = columns.cut(labels.spread(call.biases))
    (batch, heads, n_rows, dim), kv_heads = q.shape, call.k.shape[1]
    n_keys, copies = keys.stop - keys.start, call.cos is not None or zeroed is not None
    limit = _SCORES // (heads // kv_heads * n_rows * n_keys)
    if copies or q.itemsize < 4:
        limit = min(limit, _PIECE // (n_keys * dim))

    if limit >= batch * kv_heads and not copies and sums is None:  # a small step, in few calls
        scoring = dense.Scoring(call.scale, call.softcap, gain, bias, mask)
        out, _ = dense.forward(q, call.k, call.v, keys, scoring)
        if out.dtype != q.dtype or not q.is_contiguous():  # the result is laid out as q is
            out = torch.empty_like(q).copy_(out)
    else:
        out = torch.empty_like(q)
        for piece in pieces(call, range(batch), limit):
            q, k, v = rotated_inputs(call, piece)
            if zeroed is not None:
                hidden = piece.of_entries(zeroed)[:, :, : keys.stop]
                k, v = (x[:, :, : keys.stop].masked_fill(hidden, 0) for x in (k, v))
            scoring = dense.Scoring(call.scale, call.softcap, *piece.of_scores(gain, bias, mask))
            result, weights = dense.forward(q, k, v, keys, scoring)
            piece.of_queries(out).copy_(result)
            if sums is not None and labels is not None:
                weights = weights.view(*q.shape[:3], -1).float()
                index = columns.cut(piece.of_entries(labels.index)).expand_as(weights)
                piece.of_queries(sums).zero_().scatter_add_(3, index, weights)
    return out if blind is None else out.masked_fill_(blind, 0)
