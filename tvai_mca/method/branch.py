"""Contrastive decoding: the second branch, a step's logits, and the cut-off."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tvai_mca.method.tokens import Tokens

# VCD's forward diffusion: the least and the most variance that a step adds, and its steps.
_VARIANCES, _STEPS, _NOISE_STEP = (1e-5, 5e-3), 1000, 500


@dataclasses.dataclass(frozen=True)
class Twins:
    """TVAI's second branch: the boosted model, run beside the plain one on the same prompt.

    It shares the plain model's keys and values wherever the boost cannot change them. For the
    other tokens it has *twins*: rows of its own in the same forward pass. Every generated token
    has a twin.

    tokens: (B, m), the prompt tokens that have one. Usually that is the last alone.
    last: (B, 1), which of the twins is the last real token's.
    """

    tokens: Tensor
    last: Tensor

    @classmethod
    def of(cls, tokens: Tokens) -> "Twins":
        """Twins for the last slots, as many as take in every token that sees the last real one."""
        count = max(1, int(tokens.sees(tokens.is_last()).sum(dim=1).max()))
        twins = tokens.keys().slot_order()[:, -count:]
        return cls(twins, (twins == tokens.last_real()).int().argmax(dim=1, keepdim=True))

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    def twinned(self, tokens: Tokens) -> Tensor:
        """(B, L): True for the real tokens that have a twin."""
        return torch.zeros_like(tokens.real).scatter(1, self.tokens, True) & tokens.real


@dataclasses.dataclass(frozen=True)
class OwnPrompt:
    """PAI's and VCD's second branch: the plain model, on a prompt that it makes from the user's.

    It shares nothing with the boosted model, so each batch entry becomes two.

    tokens: its prompt, padded to the length of the user's.
    sources: (B, L), where each of those is in the user's. None if they are the same tokens.
    """

    tokens: Tokens
    sources: Tensor | None = None

    @classmethod
    def without_images(cls, tokens: Tokens, marks: Sequence[int]) -> "OwnPrompt":
        """The text, closed up and padded on the left. `marks` are the ids that frame an image."""
        text = tokens.real & ~tokens.image & ~torch.isin(tokens.ids, tokens.ids.new_tensor(marks))
        if not text.any(dim=1).all():
            raise ValueError('against="no_image" needs some text in every prompt')
        real, sources = text.sort(dim=1, stable=True)
        ids, block = (x.gather(1, sources) for x in (tokens.ids, tokens.block))
        return cls(
            Tokens.text(*ids.shape)._replace(ids=ids, real=real, block=block & real), sources
        )


Branch = Twins | OwnPrompt


def with_noise(pixels: Tensor) -> Tensor:
    """VCD's distortion of normalised pixels. It draws from torch's generator for their device."""
    least, most = _VARIANCES
    variances = least + (most - least) * torch.linspace(-6, 6, _STEPS, device="cpu").sigmoid()
    signal = float((1 - variances[: _NOISE_STEP + 1]).prod())
    noise = torch.randn(pixels.shape, dtype=torch.float32, device=pixels.device)
    if pixels.ndim == 5:  # (B, images, C, H, W), in which models know padding by its zeros
        noise *= pixels.flatten(2).any(dim=2)[..., None, None, None]
    return (math.sqrt(signal) * pixels.float() + math.sqrt(1 - signal) * noise).to(pixels.dtype)


class Contrast:
    """Each step calls `combine`, and later `cut`. A server gives each row its values, (B, 1)."""

    def __init__(self, gamma: float | Tensor, cutoff: float | Tensor) -> None:
        self.gamma, self._margin = gamma, torch.as_tensor(cutoff, dtype=torch.float32).log()
        self._shift: Tensor | None = None

    def combine(self, logits: Tensor) -> Tensor:
        """From (B, 2, V), the plain and the boosted model's logits, to float32 (B, 1, V).

        The result keeps the scale of the model's own logits, on which penalties depend.
        """
        plain, boosted = logits.log_softmax(dim=2, dtype=torch.float32).unbind(dim=1)
        self._shift = (boosted - plain).mul_(self.gamma - 1)
        return (logits[:, 1] + self._shift)[:, None]

    def cut(self, scores: Tensor) -> Tensor:
        """Ban the tokens of (B, V) that would be unlikely without the contrast."""
        if self._shift is None:
            return scores
        own = scores - self._shift.to(scores.device)
        least = own.amax(dim=1, keepdim=True) + self._margin
        return torch.where(own < least, -math.inf, scores)
