"""Rotary position embedding in transformers' rotate-half form."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (B, H, L, D) by tables of (B or 1, L, R), rounding once."""
    width, wide = cos.shape[2], torch.promote_types(x.dtype, torch.float32)
    low, high = slice(width // 2), slice(width // 2, width)
    cos, sin = cos.to(wide), sin.to(wide)
    out = torch.empty_like(x)
    out[..., width:] = x[..., width:]
    heads_at_once = max(1, 2**20 // x[:, 0].numel())
    for part, target in zip(x.split(heads_at_once, 1), out.split(heads_at_once, 1), strict=True):
        turned = part[..., :width] * cos[:, None]
        turned[..., low].addcmul_(part[..., high], sin[:, None, :, low], value=-1)
        turned[..., high].addcmul_(part[..., low], sin[:, None, :, high])
        target[..., :width] = turned
    return out
