"""Attention with its scores written out, for the rows that a fused kernel cannot serve.

Arithmetic is in float32 or wider. Scores are held as (B × Hkv, group × rows, keys), so that each
key is read once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.chunked import products


class Scoring(NamedTuple):
    """What turns q·k into a score, in this order. Tensors broadcast to (B, H, rows, keys)."""

    scale: float
    softcap: float | None
    gain: Tensor | None
    bias: Tensor | None
    mask: Tensor | None  # 0 or -inf


def forward(
    q: Tensor, k: Tensor, v: Tensor, keys: slice, scoring: Scoring, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output and the weights on these keys, and fill any `lse`, (B, H, rows)."""
    scores = _cap(products.scores(q, k, keys, scoring.scale), scoring)
    weights = _weights(scores, q, scoring)
    if lse is not None:  # the largest weight is exp(peak - lse), so no second exp is needed
        lse.copy_((scores.amax(dim=2) - weights.amax(dim=2).log_()).view(lse.shape))
    return products.weighted_sum(weights, v, keys).view_as(q), weights


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    d_lse: Tensor | None,
    d_tables: Tensor | None,
    to_inputs: bool,
) -> list[Tensor]:
    """Return dq, dk and dv if `to_inputs`. The inputs are in float32 or wider.

    `d_tables`, (B, H, 2, keys), has the gradients of each key's gain and bias added to it.
    """
    shape, k, v = k.shape, k.flatten(0, 1), v.flatten(0, 1)
    packed, d_out = (x.reshape(len(k), -1, shape[3]) for x in (q * scoring.scale, d_out))
    scores = _cap(packed.bmm(k.mT), scoring)
    weights = _weights(scores.clone(), q, scoring)
    ds = torch.ops.aten._softmax_backward_data(d_out.bmm(v.mT), weights, 2, weights.dtype)
    if d_lse is not None:
        ds.addcmul_(weights, d_lse.reshape(len(ds), -1, 1))
    by_row = _by_row(ds, q)
    if d_tables is not None:
        d_tables[:, :, 0] += _by_row(scores.abs().mul_(ds), q).sum(dim=2)
        d_tables[:, :, 1] += by_row.sum(dim=2)
    if not to_inputs:
        return []
    if scoring.gain is not None:
        by_row.addcmul_(_by_row(scores.sign().mul_(ds), q), scoring.gain)
    if scoring.softcap is not None:
        ds.addcmul_(ds, scores.div_(scoring.softcap).square_(), value=-1)
    dq, dk, dv = ds.bmm(k).mul_(scoring.scale), ds.mT.bmm(packed), weights.mT.bmm(d_out)
    return [dq.view(q.shape), dk.view(shape), dv.view(shape)]


def _cap(scores: Tensor, scoring: Scoring) -> Tensor:
    cap = scoring.softcap
    return scores if cap is None else scores.div_(cap).tanh_().mul_(cap)


def _weights(scores: Tensor, q: Tensor, scoring: Scoring) -> Tensor:
    """Boost and mask `scores` in place, and return their softmax."""
    _, _, gain, bias, mask = scoring
    by_row = _by_row(scores, q)
    if gain is not None:
        by_row.addcmul_(by_row.abs(), gain)
    if bias is not None:
        by_row.add_(bias)
    if mask is not None:
        by_row.add_(mask)
    return scores.softmax(2)


def _by_row(scores: Tensor, q: Tensor) -> Tensor:
    batch, heads, n_rows, _ = q.shape
    return scores.view(batch, heads, n_rows, -1)
