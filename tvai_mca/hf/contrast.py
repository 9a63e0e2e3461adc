"""Contrastive decoding's scores."""

import math

import torch
from torch import Tensor

_CUTOFF = math.log(0.1)
# Not -inf: if the user's logits processors ban every other token, the best of these must win.
# float32 still tells scores 0.001 apart down here.
CUT_PENALTY = 1e4


def contrast(logits: Tensor, gamma: float) -> Tensor:
    """Combine (B, 2, V), the plain and the boosted model's logits, into float32 (B, 1, V)."""
    plain, boosted = logits.log_softmax(dim=2, dtype=torch.float32).split(1, dim=1)
    cut = boosted < boosted.amax(dim=2, keepdim=True) + _CUTOFF
    return torch.lerp(plain, boosted, gamma).sub_(cut.float(), alpha=CUT_PENALTY)
