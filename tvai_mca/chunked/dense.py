"""Attention with its scores written out, for the rows that a fused kernel cannot boost or cap.

`bias` (0 or -inf) and `gain` broadcast to (B, H, rows, keys). Arithmetic is in float32
or wider.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def slot_gains(gains: Tensor, labels: Tensor) -> Tensor:
    """The gain of each of (B, n) labels; label 0 has none."""
    padded = torch.constant_pad_nd(gains, (1, 0)).expand(labels.shape[0], -1)
    return padded.gather(1, labels.long())


def forward(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    bias: Tensor | None,
    gain: Tensor | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Attend to several runs of keys as if they were joined. Returns the output and the weights."""
    packed = _pack(q, keys[0]) * scale
    scores = [packed.bmm(_flat(k).mT) for k in keys]
    joined = scores[0] if len(keys) == 1 else torch.cat(scores, dim=2)
    weights = _weights(_cap(joined, softcap), q, bias, gain)
    runs = weights.split_with_sizes([k.shape[2] for k in keys], 2) if len(keys) > 1 else [weights]
    out = runs[0].bmm(_flat(values[0]))
    for run, v in zip(runs[1:], values[1:], strict=True):
        out.baddbmm_(run, _flat(v))
    return out.view(q.shape), weights


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = k.shape
    packed, d_out, k, v = _pack(q, k) * scale, _pack(d_out, k), _flat(k), _flat(v)
    scores = _cap(packed @ k.mT, softcap)
    cap_slope = None if softcap is None else 1 - (scores / softcap).square_()
    slope = None if gain is None else _by_row(scores, q).sign().mul_(gain).add_(1)
    weights = _weights(scores, q, bias, gain)
    ds = (d_out @ v.mT).mul_(weights)
    ds.addcmul_(weights, ds.sum(dim=2, keepdim=True), value=-1)
    if slope is not None:
        _by_row(ds, q).mul_(slope)
    if cap_slope is not None:
        ds.mul_(cap_slope)
    dq, dk, dv = (ds @ k).mul_(scale), ds.mT @ packed, weights.mT @ d_out
    return dq.view(q.shape), dk.view(shape), dv.view(shape)


def _cap(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def _weights(scores: Tensor, q: Tensor, bias: Tensor | None, gain: Tensor | None) -> Tensor:
    """Boost, then mask, then softmax. Overwrites `scores`."""
    by_row = _by_row(scores, q)
    if gain is not None:
        by_row.addcmul_(by_row.abs(), gain)
    if bias is not None:
        by_row.add_(bias)
    return scores.softmax(dim=2)


def _pack(x: Tensor, k: Tensor) -> Tensor:
    """(B, H, rows, D) as (B × Hkv, group × rows, D), so that each key is read once."""
    return _widen(x).reshape(k.shape[0] * k.shape[1], -1, k.shape[3])


def _flat(x: Tensor) -> Tensor:
    return _widen(x).flatten(0, 1)


def _by_row(scores: Tensor, q: Tensor) -> Tensor:
    return scores.view(q.shape[0], -1, q.shape[2], scores.shape[2])


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x
