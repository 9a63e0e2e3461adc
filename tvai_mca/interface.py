"""The public operator: validation and dispatch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tvai_mca import ops
from tvai_mca.checks import check_device, check_tensor, check_values
from tvai_mca.layout import Layout
from tvai_mca.plan import MAX_KEYS, Call
from tvai_mca.reference import reference_attention

# Looking at a tensor's values stalls the host, so gains are looked at once for each `_version`.
_finite_gains = WeakTensorKeyDictionary()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None = None,
    gains: Tensor | Sequence[float] | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Attention with the TVAI boost and the MCA mask; differentiable in q, k and v.

    Args:
        q: (B, H, Lq, D), any strides. The queries are the last Lq of the Lk tokens.
        k, v: (B, Hkv, Lk, D), where Hkv divides H.
        layout: segments, boosted rows, positions and padding. Default: plain causal attention.
        gains: (S,) or (B, S), each segment's g in s' = s + g·|s|. A tensor is faster than a list.
        rotary: (cos, sin), each (B or 1, Lk, R) with R <= D, in transformers' rotate-half form.
            q and k then come unrotated.
        scale: positive. Default: D ** -0.5.
        backend: "triton", "torch" or "reference". Default: triton on a GPU, torch elsewhere.

    Returns:
        (B, H, Lq, D). A row that sees no key is zero.
    """
    q, k, v = _checked_inputs(q, k, v)
    batch, _, n_queries, dim = q.shape
    device = q.device
    backend = ops.choose_backend(backend, device)
    if layout is None:
        layout = Layout()
    elif not isinstance(layout, Layout):
        raise TypeError(f"layout must be a tvai_mca.Layout; got {type(layout).__name__}")
    if scale is None:
        scale = dim**-0.5
    elif isinstance(scale, Tensor) or not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive, finite number; got {scale!r}")
    plan = layout.plan(batch, n_queries, k.shape[2], device)
    per_segment = None if gains is None else _checked_gains(gains, layout, q)
    cos, sin = (None, None) if rotary is None else _checked_rotary(rotary, k)

    if backend == "reference" or q.numel() == 0:
        return reference_attention(q, k, v, layout, per_segment, rotary, scale)
    if per_segment is not None:
        per_segment = per_segment.float().contiguous() if per_segment.numel() else None
    return ops.attend(Call(q, k, v, plan, float(scale), per_segment, cos, sin), backend)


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


def _checked_gains(gains: Tensor | Sequence[float], layout: Layout, q: Tensor) -> Tensor:
    if layout.n_segments is None:
        raise ValueError("gains need a layout with segments")
    if isinstance(gains, list | tuple):
        gains = torch.tensor(gains, dtype=torch.float32, device=q.device)
    if not isinstance(gains, Tensor) or not gains.is_floating_point():
        found = getattr(gains, "dtype", type(gains).__name__)
        raise TypeError(f"gains must be a floating-point tensor or a list; got {found}")
    batch, count = len(q), layout.n_segments
    if gains.shape != (count,) and gains.shape != (batch, count):
        raise ValueError(
            f"gains must have shape ({count},) or ({batch}, {count}) to match layout.segments; "
            f"got {tuple(gains.shape)}"
        )
    _check_constant("gains", gains, q)
    eager = not torch.compiler.is_compiling()
    if not eager or _finite_gains.get(gains) != _version(gains):
        check_values(gains.isfinite(), "gains must be finite")
        if eager:
            _finite_gains[gains] = _version(gains)
    return gains


def _version(x: Tensor) -> int:
    """The number of in-place changes, where PyTorch counts them."""
    return 0 if x.is_inference() else x._version


def _checked_rotary(rotary: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(rotary, tuple | list) or len(rotary) != 2:
        raise TypeError("rotary must be a pair of tensors, (cos, sin)")
    for table in rotary:
        check_tensor("rotary", table, "floating-point", ("B or 1", "Lk", "R"))
        _check_constant("rotary", table, k)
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


def _check_constant(name: str, value: Tensor, q: Tensor) -> None:
    check_device(name, value, "q", q.device)
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but only q, k and v get one; detach it")
