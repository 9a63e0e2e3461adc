"""Ours, and the other ways to compute each case, each at its best.

A contender takes a `Workload`, prepares what it can outside the timed region, and returns a
function of no arguments that gives (B, H, Lq, D). A ceiling computes plain attention instead.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from tvai_mca import ops
from tvai_mca.benchmarks.cases import SUITES, Workload
from tvai_mca.testing.pages import paged_job

Runner = Callable[[], Tensor]
# On a CPU, running out of memory kills the process instead of raising an error.
_CPU_SQUARE_BYTES = 2**30


class Contender(NamedTuple):
    """`arrange` gives it the tensors in the form that suits it best, and is not timed."""

    prepare: Callable[[Workload], Runner]
    role: str = "peer"
    arrange: Callable[[Workload], Workload] = lambda workload: workload


def ours(p: Workload, backend: str | None = None) -> Runner:
    return functools.partial(p.attend, p.q, p.k, p.v, backend)


def ours_paged(p: Workload, backend: str | None) -> Runner:
    """As a server calls it: on shuffled pages of 16 keys, which get the queries' own keys first."""
    call = p.inner_call()._replace(gains=p.tables["gains"])
    return paged_job(call, ops.choose_backend(backend, p.device))


def _guard_square(p: Workload, count: int) -> None:
    if p.device.type == "cpu" and count * p.n_queries * p.shape.length * 4 > _CPU_SQUARE_BYTES:
        raise MemoryError("its n×n array is over 1 GiB")


def _visible(p: Workload) -> Tensor:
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


def eager(p: Workload) -> Runner:
    _guard_square(p, p.shape.batch * p.q.shape[1])
    bias = None if p.decodes else _additive(_visible(p), p.q)
    gains = None if p.mca else p.key_gains.to(p.q.dtype)
    return lambda: _eager(p.q, p.k, p.v, bias, gains)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, backend: Any = None, **options: Any) -> Tensor:
    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def sdpa_dense(p: Workload) -> Runner:
    bias = _additive(_visible(p), p.q)
    group = p.q.shape[1] // p.k.shape[1]
    if p.device.type == "cpu" or group == 1:
        return lambda: _sdpa(p.q, p.k, p.v, attn_mask=bias)
    # With grouped heads and a mask, a GPU would fall back to the unfused kernel.
    return lambda: _sdpa(p.q, *(x.repeat_interleave(group, 1) for x in (p.k, p.v)), attn_mask=bias)


def causal(backend: Any) -> Callable[[Workload], Runner]:
    def prepare(p: Workload) -> Runner:
        k, v = p.caches[0]
        return lambda: _sdpa(p.q, k, v, backend, is_causal=not p.decodes)

    return prepare


def flash_attn_2(p: Workload) -> Runner:
    from flash_attn import flash_attn_func

    q, k, v = (x.transpose(1, 2) for x in (p.q, p.k, p.v))
    return lambda: flash_attn_func(q, k, v, causal=True).transpose(1, 2)


def flash_attn_4(p: Workload) -> Runner:
    """PyTorch compiles our `score_mod` and `mask_mod` for FlashAttention-4's kernel."""
    import flash_attn.cute  # noqa: F401

    return flex(p, kernel_options={"BACKEND": "FLASH"})


def with_last_row(plain: Callable[[Workload], Runner]) -> Contender:
    """Plain attention, and then the one boosted row again in eager PyTorch."""

    def prepare(p: Workload) -> Runner:
        run, last, gains = plain(p), p.q[:, :, -1:], p.key_gains.to(p.q.dtype)

        def both() -> Tensor:
            out = run()
            out[:, :, -1:] = _eager(last, p.k, p.v, None, gains)
            return out

        return both

    return Contender(prepare, arrange=Workload.head_major)


def flex(p: Workload, **options: Any) -> Runner:
    return _flex(p, p.q, p.k, p.v, options)


def _flex(p: Workload, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Runner:
    n, gains, positions, last = p.shape.length, p.key_gains, p.positions, q.shape[2] - 1
    if not p.mca:
        options["score_mod"] = lambda s, b, h, i, j: s + (i == last) * gains[j] * s.abs()
    if not p.decodes:
        _guard_square(p, 1)
        by_position = lambda b, h, i, j: positions[j] <= positions[i]  # noqa: E731
        sees = by_position if p.mca else lambda b, h, i, j: j <= i
        options["block_mask"] = create_block_mask(sees, None, None, n, n, p.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, enable_gqa=True, **options)


def two_caches(plain: str, boosted: str) -> Callable[[Workload], Runner]:
    """Both branches of contrast, each on its own whole cache."""

    def prepare(p: Workload) -> Runner:
        rows = [row.contiguous() for row in p.q.split(1, dim=2)]
        (plain_k, plain_v), (k, v) = p.caches
        first = functools.partial(_sdpa, rows[0], plain_k, plain_v)
        if plain == "eager":
            first = functools.partial(_eager, rows[0], plain_k, plain_v, None, None)
        second: Runner = functools.partial(_eager, rows[1], k, v, None, p.key_gains.to(p.q.dtype))
        if boosted == "flex":
            second = _flex(p, rows[1], k, v, {})
        return lambda: torch.cat([first(), second()], dim=2)

    return prepare


def contenders(suite: str, device: torch.device, backend: str | None) -> dict[str, Contender]:
    gpu = device.type == "cuda"
    table = {
        "ours": Contender(functools.partial(ours, backend=backend), "ours"),
        "eager": Contender(eager),
    }
    if suite == "prefill":
        table["sdpa mask + row"] = with_last_row(sdpa_dense)
        table["sdpa + row"] = with_last_row(causal(None))
        if gpu:
            table["cudnn + row"] = with_last_row(causal(SDPBackend.CUDNN_ATTENTION))
            table["flash-attn 2 + row"] = with_last_row(flash_attn_2)
    if suite in ("mca", "training"):
        table["sdpa mask"] = Contender(sdpa_dense)
        table["flex sorted"] = Contender(flex, arrange=Workload.presorted)
    if suite == "twin":
        table["eager"] = Contender(two_caches("eager", "eager"))
        table["sdpa + eager"] = Contender(two_caches("sdpa", "eager"))
        table["sdpa + flex"] = Contender(two_caches("sdpa", "flex"))
    else:
        table["flex"] = Contender(flex)
        if gpu:
            table["flash-attn 4"] = Contender(flash_attn_4)
    if gpu and suite in ("twin", "prefill"):
        table["ours, paged"] = Contender(functools.partial(ours_paged, backend=backend), "ours")
    table["plain flash"] = Contender(causal(SDPBackend.FLASH_ATTENTION), "ceiling")
    if gpu:
        table["plain cudnn"] = Contender(causal(SDPBackend.CUDNN_ATTENTION), "ceiling")
    return table


def matches(words: Sequence[str] | None, name: str) -> bool:
    return words is None or any(word in name for word in words)


def require_matches(words: Sequence[str] | None, device: torch.device) -> None:
    names = sorted({name for suite in SUITES for name in contenders(suite, device, None)})
    for word in words or ():
        if not any(word in name for name in names):
            raise ValueError(f"--peers: no name here holds {word!r}; they are {', '.join(names)}")
