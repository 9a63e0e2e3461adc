"""Ours, and the other ways to compute each case, each at its best.

A contender takes a `Problem`, prepares what it can outside the timed region, and returns a
function of no arguments that gives (B, H, Lq, D). A ceiling computes plain attention instead.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import tvai_mca
from tvai_mca import ops
from tvai_mca.benchmarks.cases import ALPHA, BETA, Problem
from tvai_mca.plan import Call, make_rows

Runner = Callable[[], Tensor]
# On a CPU, running out of memory kills the process instead of raising an error.
_CPU_SQUARE_BYTES = 2**30


class Contender(NamedTuple):
    """One that is `presorted` gets the tokens sorted by level, and the sorting is not timed."""

    prepare: Callable[[Problem], Runner]
    role: str = "peer"
    presorted: bool = False


def make_layout(p: Problem) -> tvai_mca.Layout:
    batch = p.case.batch
    if p.mca:
        return tvai_mca.Layout(positions=p.positions.expand(batch, -1))
    bounds = [[p.image.start, p.image.stop], [p.image.stop, p.case.prompt]]
    return tvai_mca.Layout(torch.tensor([bounds] * batch, device=p.device))


def ours(p: Problem, backend: str | None = None) -> Runner:
    layout, gains = make_layout(p), None if p.mca else torch.tensor([BETA, ALPHA], device=p.device)
    if p.case.suite != "twin":
        return lambda: tvai_mca.attention(p.q, p.k, p.v, layout, gains, backend=backend)
    batch, n = p.case.batch, p.case.length  # only `generate` has twins, so this is its inner call
    planes = [0, 0], [n, n], [0, 1], [n, p.fork]
    rows = make_rows(*(torch.tensor([plane] * batch, device=p.device) for plane in planes))
    plan = layout.plan(batch, 2, n, p.q.device)._replace(rows=rows)
    call = Call(p.q, p.k, p.v, plan, p.dim**-0.5, gains, tail_k=p.tail_k, tail_v=p.tail_v)
    return functools.partial(ops.attend, call, ops.choose_backend(backend, p.device))


def _guard_square(p: Problem, count: int) -> None:
    if p.device.type == "cpu" and count * p.n_queries * p.case.length * 4 > _CPU_SQUARE_BYTES:
        raise MemoryError("its n×n array is over 1 GiB")


def _visible(p: Problem) -> Tensor:
    _guard_square(p, 1)
    return p.positions <= p.positions[:, None]


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)


def _eager(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, gains: Tensor | None) -> Tensor:
    """The papers' method, except that grouped heads share their keys without a copy."""
    batch, heads, n_queries, dim = q.shape
    s = (q.reshape(batch, k.shape[1], -1, dim) @ k.mT * dim**-0.5).view(batch, heads, n_queries, -1)
    if gains is not None:
        s[:, :, -1] += gains * s[:, :, -1].abs()
    weights = (s if bias is None else s + bias).softmax(dim=3, dtype=torch.float32).to(q.dtype)
    return (weights.view(batch, k.shape[1], -1, k.shape[2]) @ v).view(q.shape)


def eager(p: Problem) -> Runner:
    _guard_square(p, p.case.batch * p.q.shape[1])
    bias = None if p.case.decodes else _additive(_visible(p), p.q)
    gains = None if p.mca else p.key_gains.to(p.q.dtype)
    return lambda: _eager(p.q, p.k, p.v, bias, gains)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, backend: Any = None, **options: Any) -> Tensor:
    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def sdpa_dense(p: Problem) -> Runner:
    bias = _additive(_visible(p), p.q)
    group = p.q.shape[1] // p.k.shape[1]
    if p.device.type == "cpu" or group == 1:
        return lambda: _sdpa(p.q, p.k, p.v, attn_mask=bias)
    # With grouped heads and a mask, a GPU would fall back to the unfused kernel.
    return lambda: _sdpa(p.q, *(x.repeat_interleave(group, 1) for x in (p.k, p.v)), attn_mask=bias)


def causal(backend: Any) -> Callable[[Problem], Runner]:
    def prepare(p: Problem) -> Runner:
        return lambda: _sdpa(p.q, p.k, p.v, backend, is_causal=not p.case.decodes)

    return prepare


def flash_attn_2(p: Problem) -> Runner:
    from flash_attn import flash_attn_func

    q, k, v = (x.transpose(1, 2) for x in (p.q, p.k, p.v))
    return lambda: flash_attn_func(q, k, v, causal=True).transpose(1, 2)


def flash_attn_4(p: Problem) -> Runner:
    """PyTorch compiles our `score_mod` and `mask_mod` for FlashAttention-4's kernel."""
    import flash_attn.cute  # noqa: F401

    return flex(p, kernel_options={"BACKEND": "FLASH"})


def with_last_row(plain: Callable[[Problem], Runner]) -> Callable[[Problem], Runner]:
    """Plain attention, and then the one boosted row again in eager PyTorch."""

    def prepare(p: Problem) -> Runner:
        run, last, gains = plain(p), p.q[:, :, -1:], p.key_gains.to(p.q.dtype)

        def both() -> Tensor:
            out = run()
            out[:, :, -1:] = _eager(last, p.k, p.v, None, gains)
            return out

        return both

    return prepare


def flex(p: Problem, **options: Any) -> Runner:
    return _flex(p, p.q, p.k, p.v, options)


def _flex(p: Problem, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Runner:
    n, gains, positions, last = p.case.length, p.key_gains, p.positions, q.shape[2] - 1
    if not p.mca:
        options["score_mod"] = lambda s, b, h, i, j: s + (i == last) * gains[j] * s.abs()
    if not p.case.decodes:
        _guard_square(p, 1)
        by_position = lambda b, h, i, j: positions[j] <= positions[i]  # noqa: E731
        sees = by_position if p.mca else lambda b, h, i, j: j <= i
        options["block_mask"] = create_block_mask(sees, None, None, n, n, p.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, enable_gqa=True, **options)


def two_caches(plain: str, boosted: str) -> Callable[[Problem], Runner]:
    """Both branches of contrast, each on its own whole cache."""

    def prepare(p: Problem) -> Runner:
        rows, cache = [row.contiguous() for row in p.q.split(1, dim=2)], p.boosted_cache
        first = functools.partial(_sdpa, rows[0], p.k, p.v)
        if plain == "eager":
            first = functools.partial(_eager, rows[0], p.k, p.v, None, None)
        second: Runner = functools.partial(_eager, rows[1], *cache, None, p.key_gains.to(p.q.dtype))
        if boosted == "flex":
            second = _flex(p, rows[1], *cache, {})
        return lambda: torch.cat([first(), second()], dim=2)

    return prepare


def contenders(suite: str, device: torch.device, quick: bool) -> dict[str, Contender]:
    gpu = device.type == "cuda"
    table = {"ours": Contender(ours, "ours"), "eager": Contender(eager)}
    if suite == "prefill":
        table["sdpa mask + row"] = Contender(with_last_row(sdpa_dense))
        table["sdpa + row"] = Contender(with_last_row(causal(None)))
        if gpu:
            table["cudnn + row"] = Contender(with_last_row(causal(SDPBackend.CUDNN_ATTENTION)))
            table["flash-attn 2 + row"] = Contender(with_last_row(flash_attn_2))
    if suite in ("mca", "training"):
        table["sdpa mask"] = Contender(sdpa_dense)
        table["flex sorted"] = Contender(flex, presorted=True)
    if suite == "twin":
        table["eager"] = Contender(two_caches("eager", "eager"))
        table["sdpa + eager"] = Contender(two_caches("sdpa", "eager"))
        table["sdpa + flex"] = Contender(two_caches("sdpa", "flex"))
    else:
        table["flex"] = Contender(flex)
        if gpu:
            table["flash-attn 4"] = Contender(flash_attn_4)
    table["plain flash"] = Contender(causal(SDPBackend.FLASH_ATTENTION), "ceiling")
    if gpu:
        table["plain cudnn"] = Contender(causal(SDPBackend.CUDNN_ATTENTION), "ceiling")
    return {name: entry for name, entry in table.items() if not (quick and "flex" in name)}
