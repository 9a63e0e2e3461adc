"""Scores as ratios of counts that add up over images, and their paired bootstrap."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


class Tally(NamedTuple):
    """For each score, a numerator and a denominator per image: arrays of (images, 2)."""

    terms: Mapping[str, np.ndarray]

    @property
    def n_images(self) -> int:
        return len(next(iter(self.terms.values())))

    def scores(self) -> dict[str, float]:
        return {name: float(_ratio(terms.sum(axis=0))) for name, terms in self.terms.items()}

    def intervals(self, baseline: "Tally") -> dict[str, tuple[float, float]]:
        """95% intervals of the change from `baseline`, resampling the same images for both."""
        names, generator = list(self.terms), np.random.default_rng(0)
        terms = np.array(
            [[tally.terms[name] for name in names] for tally in (self, baseline)], float
        )
        n_images = self.n_images
        draws = (generator.integers(n_images, size=n_images) for _ in range(_RESAMPLES))
        scores = _ratio(np.array([np.bincount(d, minlength=n_images) @ terms for d in draws]))
        low, high = np.percentile(scores[:, 0] - scores[:, 1], [2.5, 97.5], axis=0).tolist()
        return dict(zip(names, zip(low, high, strict=True), strict=True))


def _ratio(sums: np.ndarray) -> np.ndarray:
    """Nothing out of nothing is 0."""
    return sums[..., 0] / np.maximum(sums[..., 1], 1)
