"""The public operator: validation and dispatch."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tvai_mca import ops
from tvai_mca.checks import check_device, check_tensor, check_values
from tvai_mca.layout import Layout
from tvai_mca.plan import MAX_KEYS, Call
from tvai_mca.reference import reference_attention

Table = Tensor | Sequence[float]

# Looking at a tensor's values stalls the host, so a table is looked at once for each `_version`.
_finite_tables = WeakTensorKeyDictionary()
# Wider than any window that can matter, and safe to subtract from an int64 position.
_WIDEST_WINDOW = 2**62


def attention(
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
) -> Any:
    """Attention with the TVAI boost and the MCA mask; differentiable in q, k, v, gains and biases.

    Args:
        q: (B, H, Lq, D), any strides. The queries are the last Lq of the Lk tokens.
        k, v: (B, Hkv, Lk, D), where Hkv divides H.
        layout: segments, boosted rows, positions and padding. Default: plain causal attention.
        gains, biases: each segment's g and b in s' = s + g·|s| + b, which boosted rows take. Each
            is (S,), (B or 1, S) or (B or 1, H, S). A tensor is faster than a list.
        rotary: (cos, sin), each (B or 1, Lk, R) with R <= D, in transformers' rotate-half form.
            q and k then come unrotated.
        scale: positive. Default: D ** -0.5.
        backend: "triton", "torch" or "reference". Default: triton on a GPU, torch elsewhere.
        window: query i sees key j only if positions[i] - positions[j] < window.
        softcap: c in s = c·tanh(s / c), which comes before the boost.
        return_lse: also return the natural log-sum-exp of each row's final scores.

    Returns:
        The output, (B, H, Lq, D), which is zero in a row that sees no key. With `return_lse`, a
        pair: that, and a differentiable float32 (B, H, Lq), which is -inf in such a row.
    """
    q, k, v = _checked_inputs(q, k, v)
    batch, _, n_queries, dim = q.shape
    device = q.device
    backend = ops.choose_backend(backend, device)
    if layout is None:
        layout = Layout()
    elif not isinstance(layout, Layout):
        raise TypeError(f"layout must be a tvai_mca.Layout; got {type(layout).__name__}")
    scale = dim**-0.5 if scale is None else _checked_positive("scale", scale)
    softcap = None if softcap is None else _checked_positive("softcap", softcap)
    window = None if window is None else _checked_window(window)
    plan = layout.plan(batch, n_queries, k.shape[2], device, window)
    g = None if gains is None else _checked_table("gains", gains, layout, q)
    b = None if biases is None else _checked_table("biases", biases, layout, q)
    cos, sin = (None, None) if rotary is None else _checked_rotary(rotary, k)

    if backend == "reference" or q.numel() == 0:
        options = {"biases": b, "window": window, "return_lse": return_lse}
        return reference_attention(q, k, v, layout, g, rotary, scale, softcap, **options)
    if layout.n_segments == 0:
        g = b = None
    call = Call(q, k, v, plan, scale, g, cos, sin, softcap, b)
    return ops.attend_with_lse(call, backend) if return_lse else ops.attend(call, backend)


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("q", q, "floating-point", ("B", "H", "Lq", "D"))
    check_tensor("k", k, "floating-point", ("B", "Hkv", "Lk", "D"))
    check_tensor("v", v, "floating-point", ("B", "Hkv", "Lk", "D"))
    q, k, v = ops.autocast(q, k, v)
    for name, x in (("k", k), ("v", v)):
        check_device(name, x, "q", q.device)
        if x.dtype != q.dtype:
            raise TypeError(f"{name} is {x.dtype}, but q is {q.dtype}")
    batch, heads, n_queries, dim = q.shape
    k_batch, kv_heads, n_keys, k_dim = k.shape
    if v.shape != k.shape:
        raise ValueError(f"v must have the shape of k, {tuple(k.shape)}; got {tuple(v.shape)}")
    if k_batch != batch or k_dim != dim or dim == 0:
        raise ValueError(
            f"q and k must share a batch size and a positive head size; "
            f"got {tuple(q.shape)} and {tuple(k.shape)}"
        )
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {kv_heads} of k")
    if n_keys > MAX_KEYS:
        raise ValueError(f"k has {n_keys} tokens, more than the limit of {MAX_KEYS}")
    if n_queries > n_keys:
        raise ValueError(f"q has {n_queries} tokens, more than the {n_keys} of k")
    return q, k, v


def _checked_positive(name: str, value: float) -> float:
    if isinstance(value, Tensor | str) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")
    return float(value)


def _checked_window(window: int) -> int:
    if isinstance(window, bool) or not isinstance(window, Integral) or window < 1:
        raise ValueError(f"window must be a positive integer; got {window!r}")
    return min(int(window), _WIDEST_WINDOW)


def _checked_table(name: str, table: Table, layout: Layout, q: Tensor) -> Tensor:
    """Gains or biases, contiguous and in the dtype that scores have."""
    if layout.n_segments is None:
        raise ValueError(f"{name} need a layout with segments")
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    if isinstance(table, list | tuple):
        table = torch.tensor(table, dtype=dtype, device=q.device)
    if not isinstance(table, Tensor) or not table.is_floating_point():
        found = getattr(table, "dtype", type(table).__name__)
        raise TypeError(f"{name} must be a floating-point tensor or a list; got {found}")
    (batch, heads, _, _), count, shape = q.shape, layout.n_segments, table.shape
    per_entry = shape[1:] in ((count,), (heads, count)) and shape[0] in (1, batch)
    if shape != (count,) and not per_entry:
        raise ValueError(
            f"{name} must have shape ({count},), ({batch} or 1, {count}) or "
            f"({batch} or 1, {heads}, {count}) to match q and layout.segments; got {tuple(shape)}"
        )
    check_device(name, table, "q", q.device)
    ready = (table if table.dtype == dtype else table.to(dtype)).contiguous()
    eager = not torch.compiler.is_compiling()
    if not eager or _finite_tables.get(table) != _version(table):
        check_values(ready.isfinite(), f"{name} must be finite")
        if eager:
            _finite_tables[table] = _version(table)
    return ready


def _version(x: Tensor) -> int:
    """The number of in-place changes, where PyTorch counts them."""
    return 0 if x.is_inference() else x._version


def _checked_rotary(rotary: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(rotary, tuple | list) or len(rotary) != 2:
        raise TypeError("rotary must be a pair of tensors, (cos, sin)")
    for table in rotary:
        check_tensor("rotary", table, "floating-point", ("B or 1", "Lk", "R"))
        check_device("rotary", table, "q", k.device)
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError("rotary requires a gradient, but gets none; detach it")
    cos, sin = rotary
    batch, _, n_keys, dim = k.shape
    tables, length, width = cos.shape
    fits = tables in (1, batch) and length == n_keys and 0 < width <= dim and width % 2 == 0
    if not fits or sin.shape != cos.shape:
        raise ValueError(
            f"rotary must hold two tables of shape ({batch} or 1, {n_keys}, R) with an even "
            f"R <= {dim}; got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    return cos, sin
