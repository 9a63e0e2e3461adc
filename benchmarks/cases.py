"""The operator's cases, and the tensors for one."""

import copy
import dataclasses
import functools
import random

import torch
from torch import Tensor

import tvai_mca

SUITES = ("prefill", "mca", "training", "decode", "twin")
# Query heads, key heads and head size.
SHAPES = {"llava": (32, 32, 128), "qwen": (28, 4, 128), "smolvlm": (9, 3, 64)}
SYSTEM, QUESTION = 35, 29  # text tokens before and after the image
ALPHA, BETA = 0.93, 0.5


@dataclasses.dataclass(frozen=True)
class Case:
    """A prompt around one square image. "mca" and "training" are under the Manhattan mask."""

    suite: str
    model: str
    batch: int
    side: int

    @property
    def decodes(self) -> bool:
        return self.suite in ("decode", "twin")

    @property
    def prompt(self) -> int:
        return SYSTEM + self.side**2 + QUESTION

    @property
    def length(self) -> int:
        return self.prompt + 37 * self.decodes

    def __str__(self) -> str:
        return f"{self.model} {self.batch}×{self.length}"


_LONG = [("llava", 1, 54), ("qwen", 1, 63), ("qwen", 1, 127)]
_GRIDS = [
    ("llava", 16, 24),
    ("llava", 1, 48),
    ("llava", 1, 64),
    ("qwen", 2, 48),
    ("smolvlm", 8, 33),
]
_STEPS = [("llava", 1, 24), ("llava", 16, 24), ("llava", 64, 24), *_LONG, ("smolvlm", 64, 33)]
_GPU = {
    "prefill": [
        ("llava", 1, 24),
        ("llava", 16, 24),
        *_LONG,
        ("smolvlm", 1, 33),
        ("smolvlm", 64, 33),
    ],
    "mca": _GRIDS,
    "training": _GRIDS,
    "decode": _STEPS,
    "twin": _STEPS,
}
_CPU_STEPS = [("smolvlm", 1, 8), ("smolvlm", 16, 33), ("llava", 1, 24), ("llava", 16, 24)]
_CPU = {
    "prefill": [("smolvlm", 1, 33), ("llava", 1, 24), ("qwen", 1, 48), ("smolvlm", 1, 148)],
    "mca": [("llava", 1, 24), ("llava", 1, 48), ("smolvlm", 1, 48), ("smolvlm", 1, 148)],
    "training": [("llava", 1, 24), ("llava", 1, 48), ("smolvlm", 1, 48)],
    "decode": _CPU_STEPS,
    "twin": _CPU_STEPS,
}


def cases(suite: str, device: torch.device, quick: bool, seed: int) -> list[Case]:
    """The fixed cases, then shapes that the seed draws, which nothing was tuned to."""
    if quick:
        return [Case(suite, "smolvlm", 1, 19)]
    gpu, draw = device.type == "cuda", random.Random(f"{seed} {suite}")
    drawn = [
        (
            draw.choice(list(SHAPES)),
            draw.randint(1, 6 if gpu else 2),
            draw.randint(9, 60 if gpu else 30),
        )
        for _ in range(2 if gpu else 1)
    ]
    return [Case(suite, *shape) for shape in (_GPU if gpu else _CPU)[suite] + drawn]


class Problem:
    """One case's tensors. As in a model, all but a cache are (batch, length, heads, dim) in memory.

    For "twin", q has the plain and the boosted row, and `tail_k` and `tail_v` are the boosted
    branch's keys and values from the last prompt token on. `blank` tensors serve for compiling.
    """

    def __init__(
        self, case: Case, device: torch.device, dtype: torch.dtype, blank: bool = False
    ) -> None:
        self.case, self.device = case, device
        heads, kv_heads, self.dim = SHAPES[case.model]
        self.n_queries = {"decode": 1, "twin": 2}.get(case.suite, case.length)
        generator = torch.Generator(device).manual_seed(0)

        def random_heads(count: int, length: int, cached: bool = False) -> Tensor:
            shape = case.batch, length, count, self.dim
            x = torch.empty(shape, device=device, dtype=dtype).transpose(1, 2)
            x = x.new_empty(x.shape) if cached else x
            x = x if blank else x.normal_(generator=generator)
            return x.requires_grad_(case.suite == "training" and not cached)

        self.q = random_heads(heads, self.n_queries)
        self.k, self.v = (random_heads(kv_heads, case.length, case.decodes) for _ in "kv")
        self.fork = case.prompt - 1
        tail = case.length - self.fork
        self.tail_k, self.tail_v = (random_heads(kv_heads, tail, cached=True) for _ in "kv")
        self.d_out = random_heads(heads, self.n_queries).detach()

        self.image = range(SYSTEM, SYSTEM + case.side**2)
        self.mca = case.suite in ("mca", "training")
        self.positions = torch.arange(case.length, device=device)
        if self.mca:
            levels = SYSTEM + tvai_mca.grid_positions(case.side, case.side).flatten().to(device)
            self.positions[self.image.start : self.image.stop] = levels
            self.positions[self.image.stop :] = levels.max() + 1 + self.positions[:QUESTION]
        self.key_gains = torch.zeros(case.length, device=device)
        self.key_gains[self.image.start : self.image.stop] = BETA
        self.key_gains[self.image.stop : case.prompt] = ALPHA

    @functools.cached_property
    def boosted_cache(self) -> tuple[Tensor, Tensor]:
        """The second whole cache that other methods keep."""
        k = torch.cat([self.k[:, :, : self.fork], self.tail_k], dim=2)
        return k, torch.cat([self.v[:, :, : self.fork], self.tail_v], dim=2)

    def presorted(self) -> "Problem":
        """The same tensors, read as tokens that come sorted by level."""
        other = copy.copy(self)
        other.positions = self.positions.sort()[0]
        return other

    def work(self) -> dict[str, float]:
        """Useful floating-point operations, or for a decode step the bytes that it must read."""
        if self.case.decodes:
            tail = self.tail_k.nbytes * (self.case.suite == "twin")
            return {"bytes": 2.0 * (self.k.nbytes + tail)}
        pairs = int(torch.searchsorted(self.positions.sort()[0], self.positions, right=True).sum())
        products = 7 if self.case.suite == "training" else 2
        return {"flops": 2.0 * products * pairs * self.dim * self.case.batch * self.q.shape[1]}
