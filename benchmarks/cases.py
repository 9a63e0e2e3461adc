"""The suites, their shapes, and the tensors for one case."""

import copy
import functools
import random
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.testing.problems import ALPHA, BETA, Problem, Shape

# The operator's suites, each a pass with a feature.
SUITES = {
    "twin": ("twin", "boost"),
    "prefill": ("prefill", "boost"),
    "mca": ("prefill", "mca"),
    "decode": ("decode", "boost"),
    "training": ("training", "mca"),
}
MODEL_SUITES = ("generate", "families")
# Query heads, key heads and head size.
MODELS = {"llava": (32, 32, 128), "qwen": (28, 4, 128), "smolvlm": (9, 3, 64)}
_TEXT, _GENERATED = 64, 37


class Case(NamedTuple):
    suite: str
    shape: Shape

    @classmethod
    def of(cls, suite: str, model: str, batch: int, side: int) -> "Case":
        """A known model's attention, on a prompt with one image of side × side tokens."""
        length = _TEXT + side**2 + _GENERATED * (suite in ("decode", "twin"))
        return cls(suite, Shape(batch, *MODELS[model], length))

    def __str__(self) -> str:
        names = [name for name, heads in MODELS.items() if heads == self.shape[1:4]]
        return f"{names[0]} {self.shape.batch}×{self.shape.length}" if names else str(self.shape)


# Model, batch and side. A run that is cut short has the first ones, so those say the most.
_LONG = [("llava", 1, 54), ("qwen", 1, 63), ("qwen", 1, 127)]
_GRIDS = [
    ("llava", 1, 48),
    ("llava", 16, 24),
    ("llava", 1, 64),
    ("qwen", 2, 48),
    ("smolvlm", 8, 33),
]
_STEPS = [("llava", 16, 24), ("llava", 1, 24), ("llava", 64, 24), *_LONG, ("smolvlm", 64, 33)]
_PROMPTS = [*_LONG, ("llava", 1, 24), ("llava", 16, 24), ("smolvlm", 1, 33), ("smolvlm", 64, 33)]
_GPU = {"prefill": _PROMPTS, "mca": _GRIDS, "training": _GRIDS, "decode": _STEPS, "twin": _STEPS}
_CPU_STEPS = [("smolvlm", 1, 8), ("smolvlm", 16, 33), ("llava", 1, 24), ("llava", 16, 24)]
_CPU = {
    "prefill": [("smolvlm", 1, 33), ("llava", 1, 24), ("qwen", 1, 48), ("smolvlm", 1, 148)],
    "mca": [("llava", 1, 24), ("llava", 1, 48), ("smolvlm", 1, 48), ("smolvlm", 1, 148)],
    "training": [(model, 1, side) for side in (24, 48, 13) for model in ("llava", "smolvlm")],
    "decode": _CPU_STEPS,
    "twin": _CPU_STEPS,
}


def standard_cases(suite: str, device: torch.device, seed: int) -> list[Case]:
    """The fixed cases, then shapes that the seed draws, which nothing was tuned to."""
    gpu, draw = device.type == "cuda", random.Random(f"{seed} {suite}")
    drawn = [
        (
            draw.choice(list(MODELS)),
            draw.randint(1, 6 if gpu else 2),
            draw.randint(9, 60 if gpu else 30),
        )
        for _ in range(2 if gpu else 1)
    ]
    return [Case.of(suite, *shape) for shape in (_GPU if gpu else _CPU)[suite] + drawn]


class Workload(Problem):
    """A case's problem, with what the peers and the clocks need beside it."""

    def __init__(
        self, case: Case, device: torch.device, dtype: torch.dtype, blank: bool = False
    ) -> None:
        kind, feature = SUITES[case.suite]
        super().__init__(kind, [feature], case.shape, device, dtype, blank)
        self.mca = feature == "mca"
        self.key_gains = torch.zeros(case.shape.length, device=device)
        self.key_gains[self.image] = BETA
        self.key_gains[self.image.stop : self.prompt] = ALPHA
        if kind == "training":
            self.d_out = self.q if blank else torch.randn_like(self.q)
            self.q, self.k, self.v = (x.detach().requires_grad_() for x in (self.q, self.k, self.v))

    @functools.cached_property
    def caches(self) -> list[list[Tensor]]:
        """The keys and values of each branch."""
        return self.branch_caches(self.k, self.v) if self.kind == "twin" else [[self.k, self.v]]

    def layers(self, total_bytes: int) -> list["Workload"]:
        """For a decode step, copies whose caches together have this size.

        A model reads its weights and its other layers between two steps of one layer, so it never
        finds the keys in the chip's cache. Taking these copies in turn has the same effect.
        """
        count = min(1024, -(-total_bytes // (2 * self.k.nbytes))) if self.decodes else 1
        copies = [copy.copy(self) for _ in range(count - 1)]
        for other in copies:
            other.k, other.v = self.k.clone(), self.v.clone()
        return [self, *copies]

    def presorted(self) -> "Workload":
        """The same tensors, read as tokens that come sorted by level."""
        other = copy.copy(self)
        other.positions = self.positions.sort()[0]
        return other

    def head_major(self) -> "Workload":
        """The same keys and values, laid out so that a matrix product need not copy them."""
        other = copy.copy(self)
        other.k, other.v = self.k.contiguous(), self.v.contiguous()
        return other

    def work(self) -> dict[str, float]:
        """Useful floating-point operations, or for a decode step the bytes that it must read."""
        if self.decodes:
            return {"bytes": float(self.k.nbytes + self.v.nbytes)}
        pairs = int(torch.searchsorted(self.positions.sort()[0], self.positions, right=True).sum())
        batch, heads, _, dim, _ = self.shape
        return {"flops": 2.0 * (7 if self.kind == "training" else 2) * pairs * dim * batch * heads}
