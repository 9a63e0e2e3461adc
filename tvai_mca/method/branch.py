"""Contrastive decoding: the second branch, a step's logits, and the cut-off."""

import dataclasses
import math

import torch
from torch import Tensor

from tvai_mca.method.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class Branch:
    """The boosted model, run beside the plain one.

    It shares the plain model's keys and values wherever the boost cannot change them. For the
    other tokens it has *twins*: rows of its own in the same forward pass. Every generated token
    has a twin.

    twins: (B, m), the prompt tokens that have one. Usually that is the last alone.
    last: (B, 1), which of the twins is the last real token's.
    """

    twins: Tensor
    last: Tensor

    @classmethod
    def of(cls, tokens: Tokens) -> "Branch":
        """Twins for the last slots, as many as take in every token that sees the last real one."""
        count = max(1, int(tokens.sees(tokens.is_last()).sum(dim=1).max()))
        twins = tokens.keys().slot_order()[:, -count:]
        return cls(twins, (twins == tokens.last_real()).int().argmax(dim=1, keepdim=True))

    @property
    def width(self) -> int:
        return self.twins.shape[1]

    def twinned(self, tokens: Tokens) -> Tensor:
        """(B, L): True for the real tokens that have a twin."""
        return torch.zeros_like(tokens.real).scatter(1, self.twins, True) & tokens.real


class Contrast:
    """Serves one call of `generate`. Each step calls `combine`, and later `cut`."""

    def __init__(self, gamma: float, cutoff: float) -> None:
        self.gamma, self.cutoff = gamma, cutoff
        self._log_ratio: Tensor | None = None

    def combine(self, logits: Tensor) -> Tensor:
        """From (B, 2, V), the plain and the boosted model's logits, to float32 (B, 1, V).

        The result keeps the scale of the model's own logits, on which penalties depend.
        """
        plain, boosted = logits.log_softmax(dim=2, dtype=torch.float32).unbind(dim=1)
        self._log_ratio = boosted - plain
        return logits[:, 1].add(self._log_ratio, alpha=self.gamma - 1)[:, None]

    def cut(self, scores: Tensor) -> Tensor:
        """Ban the tokens of (B, V) that would be unlikely without the contrast."""
        if not self.cutoff or self._log_ratio is None:
            return scores
        own = scores.sub(self._log_ratio.to(scores.device), alpha=self.gamma - 1)
        least = own.amax(dim=1, keepdim=True) + math.log(self.cutoff)
        return torch.where(own < least, -math.inf, scores)
