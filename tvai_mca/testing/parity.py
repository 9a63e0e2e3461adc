"""The one rule for numerical parity."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.interface import attention
from tvai_mca.layout import Layout
from tvai_mca.reference import eager_attention, rotate

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Parity(NamedTuple):
    """A result's largest error, and the largest that the rule allows."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # which NaN is not

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, allowed {self.allowed:.3g}"


def measure(
    actual: Tensor, exact: Tensor, eager: Tensor | None, name: str, terms: float = 0.0
) -> Parity:
    """The rule of `assert_close`. A result that cancels keeps the rounding of its `terms`."""
    if actual.shape != exact.shape:
        raise AssertionError(f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}")
    size = max(terms, _largest(exact))
    if actual.element_size() >= 4:
        allowed = 1e-5 * size
    elif eager is None:
        raise TypeError(f"a {actual.dtype} result is judged by eager PyTorch's; pass that as eager")
    else:
        allowed = 2 * _largest(eager - exact) + torch.finfo(actual.dtype).eps / 2 * size
    return Parity(name, _largest(actual - exact), allowed)


def assert_close(
    actual: Tensor, exact: Tensor, eager: Tensor | None = None, name: str = "output"
) -> None:
    """Hold `actual` to `exact`, which was computed in float64 from the same inputs.

    A float32 result must be within 1e-5 of the largest magnitude. A 16-bit one must be within twice
    the error of `eager`, which is eager PyTorch's result in that dtype, plus one rounding of the
    largest magnitude.
    """
    require([measure(actual, exact, eager, name)])


def assert_parity(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None = None,
    gains: Tensor | Sequence[float] | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    backend: str | None = None,
    *,
    grad: bool = False,
) -> list[Tensor]:
    """Hold `tvai_mca.attention` on these arguments to the eager reference, by `assert_close`.

    With `grad`, the gradients of q, k and v are held too. Returns the output and any gradients.
    The reference writes out (B, H, Lq, Lk) scores in float64.
    """
    per_segment = None if gains is None else torch.as_tensor(gains, device=q.device)
    results, parities = compare(
        lambda q, k, v: attention(q, k, v, layout, gains, rotary, scale, backend),
        lambda q, k, v: eager_attention(q, k, v, layout or Layout(), per_segment, rotary, scale),
        (q, k, v),
        upstream(q, k, rotary) if grad else None,
    )
    require(parities)
    return results


def require(parities: Iterable[Parity]) -> None:
    if misses := [str(parity) for parity in parities if not parity.passed]:
        raise AssertionError("; ".join(misses))


def compare(
    function: Attention, oracle: Attention, qkv: Sequence[Tensor], d_out: Tensor | None = None
) -> tuple[list[Tensor], list[Parity]]:
    """Measure a function of q, k and v against an eager one; given `d_out`, gradients too."""

    def run(runner: Attention, dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_(d_out is not None) for x in qkv]
        with torch.enable_grad():
            out = runner(*inputs)
        gradients = () if d_out is None else torch.autograd.grad(out, inputs, d_out.to(dtype))
        return [out.detach(), *gradients]

    dtype = qkv[0].dtype
    actual, exact, eager = run(function, dtype), run(oracle, torch.float64), run(oracle, dtype)
    if any(x.dtype != dtype for x in actual):
        raise AssertionError(f"{dtype} inputs gave results in {[x.dtype for x in actual]}")
    if not all(x.isfinite().all() for x in eager):  # float16 scores overflowed
        eager = run(oracle, torch.float32)
    q, k, v = (float(x.detach().float().nan_to_num(0, 0, 0).square().mean().sqrt()) for x in qkv)
    terms = {"output": v, "dq": v * k, "dk": v * q, "dv": 1.0}  # d_out is of order 1
    parities = [
        measure(actual[i], exact[i], eager[i], name, min(1.0, terms[name]))
        for i, name in enumerate(list(terms)[: len(actual)])
    ]
    return actual, parities


def upstream(
    q: Tensor,
    k: Tensor,
    rotary: tuple[Tensor, Tensor] | None = None,
    rows: Tensor | slice = slice(None),
) -> Tensor:
    """A random gradient for these rows of the output.

    The boost's |s| has no slope at zero, and float32 cannot tell on which side of zero a score lies
    if it is within rounding of it. The rare row with such a score gets no gradient.
    """
    wide_q = rotate(q.detach().double(), rotary)[:, :, rows]
    d_out = torch.randn(wide_q.shape, generator=torch.Generator().manual_seed(99)).to(q)
    if q.dtype != torch.float32:  # in 16 bits, eager PyTorch has the same trouble
        return d_out
    wide_k = rotate(k.detach().double(), rotary).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    rounding = 2 * torch.finfo(q.dtype).eps * (wide_q.abs() @ wide_k.abs().mT)
    return d_out.masked_fill(((wide_q @ wide_k.mT).abs() < rounding).any(dim=3, keepdim=True), 0)


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0
