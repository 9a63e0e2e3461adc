"""The backends behind `torch.library` operators, with autograd."""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tvai_mca.plan import SUMMED_LABELS, Call, Plan
from tvai_mca.unfused import unfused_attention

BACKENDS = ("triton", "torch", "reference")
_MODULES = {"triton": "tvai_mca.kernels.backend", "torch": "tvai_mca.chunked"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MAX_KERNEL_DIM = 256

# A `Call`, flattened.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor rows, Tensor? query_order, Tensor? key_order, "
    "Tensor? labels, float scale, Tensor? gains, Tensor? cos, Tensor? sin, "
    "Tensor? tail_k, Tensor? tail_v, float? softcap"
)


def choose_backend(backend: str | None, device: torch.device) -> str:
    """Check a backend's name, or pick the default for `device`."""
    if backend is None:
        # Triton uses tensor cores from sm_80 on. On older cards, PyTorch's kernels are the faster.
        fast = device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8
        return "triton" if fast and _HAS_TRITON else "torch"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(BACKENDS)}; got {backend!r}")
    if backend == "triton" and not _HAS_TRITON:
        raise ImportError('backend="triton" needs the triton package, which is not installed')
    return backend


def attend(call: Call, backend: str) -> Tensor:
    """Run a call on a backend that `choose_backend` has returned."""
    if backend == "reference":
        return unfused_attention(call)
    q, k, v = call.q, call.k, call.v
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        _refuse_transforms(call, backend)
    if backend == "triton" and (q.dtype == torch.float64 or q.shape[3] > _MAX_KERNEL_DIM):
        raise ValueError(
            f'backend="triton" takes 16- and 32-bit heads of up to {_MAX_KERNEL_DIM}, but q is '
            f'{q.dtype} with head size {q.shape[3]}. Use backend="torch".'
        )
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if training or type(q) is not Tensor or q.is_meta or torch.compiler.is_compiling():
        return _attention(*_flatten(call), backend, training)[0]
    # The dispatcher would cost as much host time as a decode kernel takes to run.
    return _module(backend).forward(call, None)


def attend_with_sums(call: Call, backend: str) -> tuple[Tensor, Tensor]:
    """A decode step's output, and its boosted rows' weight on each label, (B, H, Lq, labels)."""
    sums = call.q.new_empty(*call.q.shape[:3], SUMMED_LABELS, dtype=torch.float32)
    return _module(backend).forward(call, None, sums), sums


def weight_received(call: Call, row_weights: Tensor, backend: str) -> Tensor:
    """Each key's attention weight, summed over heads and over rows weighted by (B, Lq): (B, Lk).

    That is the gradient in v of the weighted rows' output, so the backward pass computes it.
    """
    module, lse, d_out = _module(backend), _empty_lse(call.q, True), torch.zeros_like(call.q)
    d_out[..., 0] = row_weights[:, None]
    _, _, dv = module.backward(call, module.forward(call, lse), lse, d_out)
    return dv[..., 0].sum(dim=1, dtype=torch.float32)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast to the autocast dtype if autocast is on, as SDPA does."""
    device = q.device.type
    if q.is_meta or not torch.is_autocast_enabled(device) or q.dtype == torch.float64:
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _refuse_transforms(call: Call, backend: str) -> None:
    """The backends fill their outputs by hand, which would lose a tangent or a mapped axis."""
    if torch._C._are_functorch_transforms_active():
        what = "torch.func's transforms"
    elif any(isinstance(x, Tensor) and forward_ad.unpack_dual(x)[1] is not None for x in call):
        what = "forward-mode differentiation"
    else:
        return
    raise NotImplementedError(
        f'backend="{backend}" does not support {what}. Use torch.autograd, or backend="reference".'
    )


@functools.cache
def _module(backend: str) -> ModuleType:
    return importlib.import_module(_MODULES[backend])


def _flatten(call: Call) -> tuple[Any, ...]:
    return *call[:3], *call.plan, *call[4:]


def _unflatten(flat: Any) -> Call:
    end = 3 + len(Plan._fields)
    return Call._make((*flat[:3], Plan._make(flat[3:end]), *flat[end:]))


def _empty_lse(q: Tensor, training: bool) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape[:3] if training else (0,), dtype=dtype)


@torch.library.custom_op(
    "tvai_mca::attention",
    mutates_args=(),
    schema=f"({_CALL}, str backend, bool training) -> (Tensor, Tensor)",
)
def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    """The output and, if training, what the backend needs for its backward pass."""
    *flat, backend, training = args
    lse = _empty_lse(flat[0], training)
    return _module(backend).forward(_unflatten(flat), lse if training else None), lse


@_attention.register_fake
def _(*args: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(args[0]), _empty_lse(args[0], training=args[-1])


@torch.library.custom_op(
    "tvai_mca::attention_backward",
    mutates_args=(),
    schema=(
        f"({_CALL}, str backend, Tensor out, Tensor lse, Tensor d_out) -> (Tensor, Tensor, Tensor)"
    ),
)
def _attention_backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *flat, backend, out, lse, d_out = args
    call, module = _unflatten(flat), _module(backend)
    dq, dk, dv = module.backward(call, out, lse, d_out)
    if call.cos is None or call.sin is None:
        return dq, dk, dv
    # Those are the gradients of the rotated q and k. RoPE is linear, so its transpose is left.
    cos, sin = call.cos, -call.sin.roll(call.sin.shape[2] // 2, dims=2)
    return module.rotate(dq, cos, sin), module.rotate(dk, cos, sin), dv


@_attention_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *flat, ctx.backend, training = inputs
    if not training or _unflatten(flat).tail_k is not None:
        raise ValueError("gradients need training=True, and a call without a tail")
    ctx.numbers = {i: x for i, x in enumerate(flat) if not isinstance(x, Tensor)}
    tensors = (x if isinstance(x, Tensor) else None for x in flat)
    # A plan, gains or angles may come from inference mode, whose tensors autograd cannot keep.
    kept = (x.clone() if x is not None and x.is_inference() else x for x in tensors)
    ctx.save_for_backward(*kept, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, out, lse = ctx.saved_tensors
    flat = [ctx.numbers.get(i, x) for i, x in enumerate(tensors)]
    gradients = _attention_backward(*flat, ctx.backend, out, lse, d_out)
    return *gradients, *[None] * (len(flat) - 1)


_attention.register_autograd(_differentiate, setup_context=_save)
