"""The backends behind `torch.library` operators, with autograd.

A backend is a module with four functions:

    forward(call, saved, sums)  the output; it fills `saved` and `sums` where they are given
    log_sum_exp(call, saved)    `saved` as natural logarithms, still in the plan's row order
    backward(call, given)       the gradients that `plan.Backward` describes
    rotate(x, cos, sin)         RoPE

Only `forward` is given a call with `fresh` keys. The Triton backend also has `paged(call)`.
"""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tvai_mca.gathered import attend_gathered
from tvai_mca.plan import START, STOP, SUMMED_LABELS, Backward, Call, Plan, by_head
from tvai_mca.unfused import unfused_attention

BACKENDS = ("triton", "torch", "reference")
_MODULES = {"triton": "tvai_mca.kernels.backend", "torch": "tvai_mca.chunked"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MAX_KERNEL_DIM = 256
_PLAIN = (Tensor, torch.nn.Parameter)

# A `Call` without `fresh`, `pages` and `out`, flattened.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor rows, Tensor? query_order, Tensor? key_order, "
    "Tensor? labels, Tensor? forks, float scale, Tensor? gains, Tensor? cos, Tensor? sin, "
    "float? softcap, Tensor? biases"
)
_BACKWARD = "Tensor out, Tensor saved, Tensor d_out, Tensor? d_lse, bool to_inputs, bool to_tables"


def choose_backend(backend: str | None, device: torch.device, head_dim: int = 0) -> str:
    """Check a backend's name, or pick the default for `device` and heads of this size."""
    if backend is None:
        # Triton uses tensor cores from sm_80 on. On older cards, PyTorch's kernels are the faster.
        fast = device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8
        return "triton" if fast and _HAS_TRITON and head_dim <= _MAX_KERNEL_DIM else "torch"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(BACKENDS)}; got {backend!r}")
    if backend == "triton" and not _HAS_TRITON:
        raise ImportError('backend="triton" needs the triton package, which is not installed')
    return backend


def attend(call: Call, backend: str) -> Tensor:
    """Run a call on a backend that `choose_backend` has returned."""
    if backend == "reference":
        return unfused_attention(call.written())
    _check_supported(call, backend)
    training = _needs_gradient(call)
    if training or _needs_dispatcher(call):
        return _apply(call.written(), backend, training, False)[0]
    return _module(backend).forward(call, None)


def attend_paged(call: Call, backend: str) -> None:
    """Run a call that has `pages`, without gradients, and fill the planned rows of `call.out`."""
    if backend == "triton":
        _check_supported(call, backend)
        _module(backend).paged(call)
    else:
        attend_gathered(call, lambda part: attend(part, backend))


def attend_with_lse(call: Call, backend: str) -> tuple[Tensor, Tensor]:
    """The output of a call with one branch, and each query's log-sum-exp, (B, H, Lq).

    The backend is "triton" or "torch".
    """
    _check_supported(call, backend)
    return _apply(call, backend, _needs_gradient(call), True)


def attend_with_sums(call: Call, backend: str) -> tuple[Tensor, Tensor]:
    """A decode step's output, and its boosted rows' weight on each label, (B, H, Lq, labels)."""
    sums = call.q.new_empty(*call.q.shape[:3], SUMMED_LABELS, dtype=torch.float32)
    return _module(backend).forward(call, None, sums), sums


def weight_received(call: Call, row_weights: Tensor, backend: str) -> Tensor:
    """Each key's attention weight, summed over heads and over rows weighted by (B, Lq): (B, Lk).

    That is the gradient in v of the weighted rows' output, so the backward pass computes it.
    """
    module, saved, d_out = _module(backend), _per_row(call.q, True), torch.zeros_like(call.q)
    d_out[..., 0] = row_weights[:, None]
    _, _, dv = module.backward(call, Backward(module.forward(call, saved), saved, d_out))
    return dv[..., 0].sum(dim=1, dtype=torch.float32)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast to the autocast dtype if autocast is on, as SDPA does."""
    device = q.device.type
    if q.is_meta or not torch.is_autocast_enabled(device) or q.dtype == torch.float64:
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _needs_dispatcher(call: Call, d_out: Tensor | None = None) -> bool:
    """Whether a tensor is more than its memory holds. The dispatcher outlasts a small kernel."""
    if torch.compiler.is_compiling():
        return True
    for x in call.q, call.k, call.v, call.gains, call.biases, call.cos, call.sin, d_out:
        if x is not None and (type(x) not in _PLAIN or x.is_neg() or x._is_zerotensor()):
            return True
    return call.q.is_meta


def _is_intercepted() -> bool:
    """A dispatch mode, such as selective checkpointing, or a transform should see one operator."""
    return is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active()


def _apply(call: Call, backend: str, training: bool, with_lse: bool) -> tuple[Tensor, Tensor]:
    direct = training and not _needs_dispatcher(call) and not _is_intercepted()
    operator = _Direct.apply if direct else _attention
    return operator(*_flatten(call), backend, training, with_lse)[:2]


def _needs_gradient(call: Call) -> bool:
    inputs = call.q, call.k, call.v, call.gains, call.biases
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _check_supported(call: Call, backend: str) -> None:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        _refuse_transforms(call, backend)
    q = call.q
    if backend == "triton" and (q.dtype == torch.float64 or q.shape[3] > _MAX_KERNEL_DIM):
        raise ValueError(
            f'backend="triton" takes 16- and 32-bit heads of up to {_MAX_KERNEL_DIM}, but q is '
            f'{q.dtype} with head size {q.shape[3]}. Use backend="torch".'
        )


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
    return *call[:3], *call.plan, *call[4:-3]


def _unflatten(flat: Any) -> Call:
    end = 3 + len(Plan._fields)
    return Call._make((*flat[:3], Plan._make(flat[3:end]), *flat[end:], None, None, None))


def _split(args: tuple[Any, ...]) -> tuple[Call, str, Backward]:
    """The backward operator's arguments."""
    end = -len(Backward._fields)
    return _unflatten(args[: end - 1]), args[end - 1], Backward._make(args[end:])


def _per_row(q: Tensor, needed: bool) -> Tensor:
    """Room for a number in each row, (B, H, Lq). An operator cannot return None in its place."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape[:3] if needed else (0,), dtype=dtype)


def _blind(plan: Plan) -> Tensor:
    """(B, 1, Lq): the rows that see no key."""
    return plan.rows[:, None, START] >= plan.rows[:, None, STOP]


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, and what the backend saves for its backward pass."""
    *flat, backend, training, with_lse = args
    call, module = _unflatten(flat), _module(backend)
    saved = _per_row(call.q, training or with_lse)
    out = module.forward(call, saved if training or with_lse else None)
    if not with_lse:
        return out, _per_row(call.q, False), saved
    lse = module.log_sum_exp(call, saved).masked_fill(_blind(call.plan), -torch.inf)
    if (order := call.plan.query_order) is not None:
        lse = torch.empty_like(lse).scatter_(2, order[:, None].long().expand_as(lse), lse)
    return out, lse, saved


_attention = torch.library.custom_op(
    "tvai_mca::attention",
    _forward,
    mutates_args=(),
    schema=f"({_CALL}, str backend, bool training, bool with_lse) -> (Tensor, Tensor, Tensor)",
)


@_attention.register_fake
def _(q: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, training, with_lse = args
    return torch.empty_like(q), _per_row(q, with_lse), _per_row(q, training or with_lse)


def _backward(call: Call, backend: str, given: Backward) -> list[Tensor]:
    module = _module(backend)
    gradients = module.backward(call, given)
    if given.to_inputs and call.cos is not None and call.sin is not None:
        # The backend has differentiated the rotated q and k. RoPE is linear: apply its transpose.
        cos, sin = call.cos, -call.sin.roll(call.sin.shape[2] // 2, dims=2)
        gradients[:2] = (module.rotate(x, cos, sin) for x in gradients[:2])
    return gradients


@torch.library.custom_op(
    "tvai_mca::attention_backward",
    mutates_args=(),
    schema=f"({_CALL}, str backend, {_BACKWARD}) -> Tensor[]",
)
def _attention_backward(*args: Any) -> list[Tensor]:
    return _backward(*_split(args))


@_attention_backward.register_fake
def _(*args: Any) -> list[Tensor]:
    call, _, given = _split(args)
    d_inputs = [torch.empty_like(x) for x in (call.q, call.k, call.v)]
    d_tables = [given.saved.new_empty(*call.q.shape[:2], 2, call.n_segments)]
    return d_inputs * given.to_inputs + d_tables * given.to_tables


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *flat, ctx.backend, training, ctx.with_lse = inputs
    if not training or _unflatten(flat).plan.forks is not None:
        raise ValueError("gradients need training=True, and a call with one branch")
    ctx.numbers = {i: x for i, x in enumerate(flat) if not isinstance(x, Tensor)}
    tensors = (x if isinstance(x, Tensor) else None for x in flat)
    # A plan, tables or angles may come from inference mode, whose tensors autograd cannot keep.
    kept = (x.clone() if x is not None and x.is_inference() else x for x in tensors)
    out, _, saved = output
    ctx.save_for_backward(*kept, out, saved)
    ctx.mark_non_differentiable(saved)


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    *tensors, out, saved = ctx.saved_tensors
    flat = [ctx.numbers.get(i, x) for i, x in enumerate(tensors)]
    call, needs = _unflatten(flat), _unflatten(ctx.needs_input_grad[: len(flat)])
    to_inputs, to_tables = any(needs[:3]), any((needs.gains, needs.biases))
    by_row = _in_row_order(d_lse, call.plan) if ctx.with_lse else None
    given = Backward(out, saved, d_out, by_row, to_inputs, to_tables)
    # Under create_graph, the operator is what refuses a second derivative.
    if torch.is_grad_enabled() or _needs_dispatcher(call, d_out) or _is_intercepted():
        results = _attention_backward(*flat, ctx.backend, *given)
    else:
        results = _backward(call, ctx.backend, given)

    gradients = dict(zip("qkv", results[:3], strict=True)) if to_inputs else {}
    for index, name in enumerate(("gains", "biases")):
        if getattr(needs, name):
            table, each = getattr(call, name), results[-1][:, :, index]
            gradients[name] = each.sum_to_size(by_head(table).shape).reshape_as(table)
    nothing = _unflatten([None] * len(flat))
    return *_flatten(nothing._replace(**gradients)), None, None, None


def _in_row_order(d_lse: Tensor, plan: Plan) -> Tensor:
    if plan.query_order is not None:
        d_lse = d_lse.gather(2, plan.query_order[:, None].long().expand_as(d_lse))
    return d_lse.masked_fill(_blind(plan), 0).contiguous()


_attention.register_autograd(_differentiate, setup_context=_save)


class _Direct(torch.autograd.Function):
    """The operator with its gradients, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*args)
        _save(ctx, args, output)
        return output[:2]  # autograd would fill a gradient of zeros for the third

    backward = staticmethod(_differentiate)
