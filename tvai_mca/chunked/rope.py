"""Rotary position embedding in transformers' rotate-half form."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (B, H, L, D) by the last L rows of (B or 1, any length, R) tables, rounding once."""
    width, wide = cos.shape[2], torch.promote_types(x.dtype, torch.float32)
    low, high = slice(width // 2), slice(width // 2, width)
    cos, sin = (table[:, -x.shape[2] :].to(wide) for table in (cos, sin))
    out = torch.empty_like(x)
    out[..., width:] = x[..., width:]
    heads_at_once = max(1, 2**20 // x[:, 0].numel())
    for part, target in zip(x.split(heads_at_once, 1), out.split(heads_at_once, 1), strict=True):
        turned = part[..., :width] * cos[:, None]
        turned[..., low].addcmul_(part[..., high], sin[:, None, :, low], value=-1)
        turned[..., high].addcmul_(part[..., low], sin[:, None, :, high])
        target[..., :width] = turned
    return out
