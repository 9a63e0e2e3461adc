"""Contrastive decoding: a step's logits, and the cut-off that follows the user's processors."""

import math

import torch
from torch import Tensor


class Contrast:
    """Serves one call of `generate`. Each step calls `combine`, and later `cut`."""

    def __init__(self, gamma: float, cutoff: float) -> None:
        self.gamma, self.cutoff = gamma, cutoff

    def combine(self, logits: Tensor) -> Tensor:
        """From (B, 2, V), the plain and the boosted model's logits, to float32 (B, 1, V).

        The result keeps the scale of the model's own logits, on which penalties depend.
        """
        plain, boosted = logits.log_softmax(dim=2, dtype=torch.float32).unbind(dim=1)
        self._log_ratio = boosted - plain
        return logits[:, 1].add(self._log_ratio, alpha=self.gamma - 1)[:, None]

    def cut(self, scores: Tensor) -> Tensor:
        """Ban the tokens of (B, V) that would be unlikely without the contrast."""
        if not self.cutoff:
            return scores
        own = scores.sub(self._log_ratio.to(scores.device), alpha=self.gamma - 1)
        least = own.amax(dim=1, keepdim=True) + math.log(self.cutoff)
        return torch.where(own < least, -math.inf, scores)
