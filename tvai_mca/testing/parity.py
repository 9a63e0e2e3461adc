"""The one rule for numerical parity."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca.interface import Table, attention
from tvai_mca.layout import Layout
from tvai_mca.reference import eager_attention, rotate

# It takes q, k, v and any tables by name. It returns the output, or that and the log-sum-exp.
Attention = Callable[..., Any]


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
    actual: Tensor,
    exact: Tensor,
    eager: Tensor | None,
    name: str,
    terms: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Parity:
    """The rule of `assert_close`, for inputs of `dtype`; by default, that of the result.

    A result that cancels keeps the rounding of its `terms`. Where `exact` is -inf, as the
    log-sum-exp of no scores is, only -inf is right.
    """
    if actual.shape != exact.shape:
        raise AssertionError(f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}")

    def error(result: Tensor) -> float:
        return _largest((result - exact).masked_fill(result.isneginf() & exact.isneginf(), 0))

    size, dtype = max(terms, _largest(exact[~exact.isneginf()])), dtype or actual.dtype
    if dtype.itemsize >= 4:
        allowed = 1e-5 * size
    elif eager is None:
        raise TypeError(f"a {dtype} result is judged by eager PyTorch's; pass that as eager")
    else:
        allowed = 2 * error(eager) + torch.finfo(dtype).eps / 2 * size
    return Parity(name, error(actual), allowed)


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
    gains: Table | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    backend: str | None = None,
    *,
    biases: Table | None = None,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    grad: bool = False,
) -> list[Tensor]:
    """Hold `tvai_mca.attention` on these arguments to the eager reference, by `assert_close`.

    With `grad`, the gradients of q, k and v are held too, and those of `gains` and `biases` if they
    require one. Returns the output, any log-sum-exp, and then the gradients, in that order. The
    reference writes out (B, H, Lq, Lk) scores in float64.
    """
    tables = {
        name: table if isinstance(table, Tensor) else torch.tensor(table, device=q.device).float()
        for name, table in (("gains", gains), ("biases", biases))
        if table is not None
    }
    options: dict[str, Any] = {"layout": layout or Layout(), "rotary": rotary, "scale": scale}
    options |= {"window": window, "softcap": softcap, "return_lse": return_lse}
    results, parities = compare(
        functools.partial(attention, **options, backend=backend),
        functools.partial(eager_attention, **options),
        (q, k, v),
        upstream(q, k, rotary) if grad else None,
        tables,
    )
    require(parities)
    return results


def require(parities: Iterable[Parity]) -> None:
    if misses := [str(parity) for parity in parities if not parity.passed]:
        raise AssertionError("; ".join(misses))


def compare(
    function: Attention,
    oracle: Attention,
    qkv: Sequence[Tensor],
    d_out: Tensor | None = None,
    tables: Mapping[str, Tensor] | None = None,
) -> tuple[list[Tensor], list[Parity]]:
    """Measure a function against an eager one; given `d_out`, its gradients too."""
    dtype = qkv[0].dtype
    actual, exact, eager = (
        _run(runner, qkv, own, d_out, tables or {})
        for runner, own in ((function, dtype), (oracle, torch.float64), (oracle, dtype))
    )
    for name, result in actual.items():
        if result.dtype != eager[name].dtype:
            raise AssertionError(f"{dtype} inputs gave {name} in {result.dtype}")
    if not all(x.isfinite().all() for name, x in eager.items() if name != "lse"):
        eager = _run(oracle, qkv, torch.float32, d_out, tables or {})  # float16 scores overflowed
    q, k, v = (float(x.detach().float().nan_to_num(0, 0, 0).square().mean().sqrt()) for x in qkv)
    terms = {"output": v, "lse": 1.0, "dq": v * k, "dk": v * q, "dv": 1.0}  # d_out is of order 1
    terms |= {"dgains": v * q * k, "dbiases": v}
    parities = [
        measure(result, exact[name], eager[name], name, min(1.0, terms[name]), dtype)
        for name, result in actual.items()
    ]
    return list(actual.values()), parities


def _run(
    runner: Attention,
    qkv: Sequence[Tensor],
    dtype: torch.dtype,
    d_out: Tensor | None,
    tables: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Every result by name. The log-sum-exp takes one column of `d_out` as its gradient."""
    inputs = {name: x.detach().to(dtype) for name, x in zip("qkv", qkv, strict=True)}
    own = {name: t.detach().to(torch.promote_types(t.dtype, dtype)) for name, t in tables.items()}
    leaves = inputs | {name: t for name, t in own.items() if tables[name].requires_grad}
    for leaf in leaves.values():
        leaf.requires_grad_(d_out is not None)
    with torch.enable_grad():
        result = runner(*inputs.values(), **own)
    outputs = result if isinstance(result, tuple) else (result,)
    results = {name: x.detach() for name, x in zip(("output", "lse"), outputs, strict=False)}
    if d_out is not None:
        upstreams = [d.to(x.dtype) for x, d in zip(outputs, (d_out, d_out[..., 0]), strict=False)]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstreams)
        results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return results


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
