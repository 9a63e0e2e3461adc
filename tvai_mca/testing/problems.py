"""One layer's attention on a made-up prompt, at any shape: what we check, time and compile."""

import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.interface import attention
from tvai_mca.layout import Layout
from tvai_mca.plan import Call, Fork, Window, spread
from tvai_mca.positions import grid_positions
from tvai_mca.reference import eager_attention
from tvai_mca.testing.pages import paged_job
from tvai_mca.testing.parity import Attention, Parity, compare, upstream

# "twin" is a decode step of both branches of contrast. "training" is a prefill and its gradients.
PASSES = ("prefill", "training", "decode", "twin")
# "boost" is the papers': one gain for each segment, in the last row. "tables" is a gain and a bias
# for each head, in the last few rows, with their gradients. "cap" is a model's soft cap, "lse" the
# log-sum-exp, and "sums" the lens's weight on each segment.
FEATURES = ("boost", "tables", "mca", "rope", "padding", "window", "cap", "lse", "sums")
# One more feature, for inference alone: the call is a server's, on a paged cache.
PAGES = "pages"
ALPHA, BETA = 0.93, 0.5

# The most scores that the float64 reference writes out: 256 MiB.
_MOST_SCORES = 2**25


class Shape(NamedTuple):
    """`length` counts the keys."""

    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    length: int

    def __str__(self) -> str:
        return f"{self.batch}×{self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


class Problem:
    """A system prompt, a square image, a question and, in a decode step, generated tokens.

        | system (35) | image (side²) | question (29 or more) | generated (37) |
                                                             ^ fork

    Short prompts get shorter texts. As in a model, all tensors but a cache are (batch, length,
    heads, dim) in memory. For "twin", q has the plain and the boosted row, and from `fork` on
    the cache has a key for each in turn. `blank` tensors serve for compiling.
    """

    def __init__(
        self,
        kind: str,
        features: Collection[str],
        shape: Shape,
        device: torch.device,
        dtype: torch.dtype,
        blank: bool = False,
    ) -> None:
        self.kind, self.features, self.shape, self.device = kind, features, shape, device
        batch, heads, kv_heads, dim, length = shape
        self.decodes = kind in ("decode", "twin")
        self.n_queries = {"decode": 1, "twin": 2}.get(kind, length)
        self.prompt = length - self.decodes * min(37, length // 4)
        self.fork, system = self.prompt - 1, min(35, self.prompt // 3)
        side = math.isqrt(self.prompt - system - min(29, self.prompt // 3))
        self.image = slice(system, system + side**2)
        generator = torch.Generator(device).manual_seed(0)

        def draw(count: int, tokens: int, cached: bool = False) -> Tensor:
            x = torch.empty(batch, tokens, count, dim, device=device, dtype=dtype).transpose(1, 2)
            x = x.new_empty(x.shape) if cached else x
            return x if blank else x.normal_(generator=generator)

        self.q = draw(heads, self.n_queries)
        n_columns = spread(length, self.fork) if kind == "twin" else length
        self.k, self.v = (draw(kv_heads, n_columns, self.decodes) for _ in "kv")

        self.positions = torch.arange(length, device=device)
        if "mca" in features:
            levels = system + grid_positions(side, side).flatten().to(device)
            self.positions[self.image] = levels
            self.positions[self.image.stop :] += levels.max() + 1 - self.image.stop
        self.tables: dict[str, Tensor] = {}
        if "tables" in features:
            for name in ("gains", "biases"):
                table = torch.randn(1, heads, 2, device=device, generator=generator) / 2
                self.tables[name] = table.requires_grad_(kind == "training")
        elif "boost" in features:
            self.tables["gains"] = torch.tensor([BETA, ALPHA], device=device)
        self.rotary = None
        self.paged = PAGES in features
        cached = kind == "twin" or self.paged  # which only models ask for, with rotated keys
        if "rope" in features and not cached and dim > 1:
            speeds = 1e4 ** -torch.linspace(0, 1, dim // 2, device=device)
            angles = (self.positions[None, :, None] * speeds).repeat(1, 1, 2)
            self.rotary = angles.cos().to(dtype), angles.sin().to(dtype)
        self.layout = self.make_layout(batch)
        inner = cached or (self.decodes and "sums" in features)
        self.options: dict[str, Any] = {
            "rotary": self.rotary,
            "window": length - length // 4 if "window" in features else None,
            "softcap": 5.0 if "cap" in features else None,
            "return_lse": "lse" in features and not inner,
        }
        self._call = self.inner_call() if inner else None

    def make_layout(self, batch: int) -> Layout:
        """Under "padding", the first entry alone is padded."""
        fields = {}
        if self.tables:
            bounds = [[self.image.start, self.image.stop], [self.image.stop, self.prompt]]
            fields["segments"] = torch.tensor([bounds], device=self.device)
        if "tables" in self.features and not self.decodes:
            fields["boost_from"] = torch.tensor([max(0, self.prompt - 40)], device=self.device)
        if "mca" in self.features:
            fields["positions"] = self.positions[None]
        if "padding" in self.features:
            real = torch.ones(batch, self.shape.length, dtype=torch.bool, device=self.device)
            real[0, : self.image.start // 2] = False
            fields["key_mask"] = real
        return Layout(**fields)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, backend: str | None = None, **tables: Tensor
    ) -> Any:
        """What `attention` returns. `tables` stand in for the problem's own."""
        tables = tables or self.tables
        gains, biases = tables.get("gains"), tables.get("biases")
        if self._call is None:
            return attention(
                q, k, v, self.layout, gains, backend=backend, biases=biases, **self.options
            )
        call = self._call._replace(q=q, k=k, v=v, gains=gains, biases=biases)
        backend = ops.choose_backend(backend, self.device)
        if self.paged:
            return paged_job(call, backend)()
        if "sums" in self.features:
            return ops.attend_with_sums(call, backend)[0]
        return ops.attend(call, backend)

    def check(self, backend: str | None = None) -> list[Parity]:
        """Run it whole, and hold its first and last batch entry to the reference.

        Where those have too many scores to write out, an even spread of their rows is held.
        """
        batch, heads, _, _, length = self.shape
        entries = torch.tensor(sorted({0, batch - 1}), device=self.device)
        count = min(self.n_queries, max(2, _MOST_SCORES // (len(entries) * heads * length)))
        rows = torch.linspace(0, self.n_queries - 1, count, dtype=torch.float64).round().long()
        rows, layout = rows.to(self.device), self.make_layout(len(entries))
        whole = self.q, self.k, self.v
        qkv = [x[entries] for x in whole]

        def ours(*parts: Tensor, **tables: Tensor) -> Any:
            q, k, v = (
                x.clone().index_copy_(0, entries, p) for x, p in zip(whole, parts, strict=True)
            )
            result = self.attend(q, k, v, backend, **tables)
            if isinstance(result, tuple):
                return tuple(x[entries][:, :, rows] for x in result)
            return result[entries][:, :, rows]

        def eager(q: Tensor, k: Tensor, v: Tensor, **tables: Tensor) -> Any:
            oracle: Attention = functools.partial(eager_attention, layout=layout, **self.options)
            if self.kind != "twin":
                return oracle(q, k, v, rows=rows, **tables)
            plain, boosted = self.branch_caches(k, v)
            rows_of_both = oracle(q[:, :, :1], *plain), oracle(q[:, :, 1:], *boosted, **tables)
            return torch.cat(rows_of_both, dim=2)

        d_out = upstream(qkv[0], qkv[1], self.rotary, rows) if self.kind == "training" else None
        return compare(ours, eager, qkv, d_out, self.tables)[1]

    def branch_caches(self, k: Tensor, v: Tensor) -> list[list[Tensor]]:
        """The plain and the boosted branch's keys and values, whole, as other methods keep them."""
        return [
            [torch.cat([x[:, :, : self.fork], x[:, :, first::2]], dim=2) for x in (k, v)]
            for first in (self.fork, self.fork + 1)
        ]

    def inner_call(self) -> Call:
        """As a model would make it, but without gains and biases."""
        batch, _, _, dim, length = self.shape
        window = self.options["window"]
        if self.kind == "twin":
            keys = self.layout.keys(batch, length, self.device)
            boosted = torch.tensor([False, True], device=self.device).expand(batch, -1)
            plan = keys.plan(
                boosted,
                sort=not keys.is_sorted(),
                queries=torch.full((batch, 2), length - 1, device=self.device),
                window=window and Window(window),
                fork=Fork(self.fork, boosted),
            )
        else:
            plan = self.layout.plan(batch, self.n_queries, length, self.q.device, window)
        cos, sin = self.rotary or (None, None)
        softcap = self.options["softcap"]
        return Call(self.q, self.k, self.v, plan, dim**-0.5, None, cos, sin, softcap=softcap)
