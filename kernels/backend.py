"""The Triton backend: picks the kernel for a call, and launches it on the tensors' device."""

import contextlib

import torch
import triton
from torch import Tensor

from tvai_mca.kernels import backward as gradients
from tvai_mca.kernels import rope
from tvai_mca.kernels.decode import decode
from tvai_mca.kernels.forward import prefill
from tvai_mca.plan import DECODE_QUERIES, Backward, Call

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    from tvai_mca.kernels.interpreter import repair

    repair()

_STAY = contextlib.nullcontext()


def forward(call: Call, saved: Tensor | None, sums: Tensor | None = None) -> Tensor:
    with _on_device_of(call.q):
        out = call.output()
        if call.q.shape[2] > DECODE_QUERIES:
            return prefill(call, out, saved)
        decode(call, out, saved, sums)
        return out


def paged(call: Call) -> None:
    assert call.pages is not None
    with _on_device_of(call.q):
        if call.pages.n_steps:  # first, since a chunk may share a page that a step completes
            decode(call, call.output(), None, None)
        if call.pages.n_steps < len(call.pages.entries):
            prefill(call, call.output(), None)


def log_sum_exp(call: Call, saved: Tensor) -> Tensor:
    return saved * call.scale  # the kernels keep scores unscaled


def backward(call: Call, given: Backward) -> list[Tensor]:
    with _on_device_of(call.q):
        return gradients.backward(call, given)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    with _on_device_of(x):
        return rope.rotate(x, cos, sin)


def _on_device_of(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    if x.is_cuda:
        current = x.get_device() == torch.cuda.current_device()
        return _STAY if current else torch.cuda.device(x.device)
    if not INTERPRETED:
        raise ValueError(
            f'backend="triton" needs tensors on a GPU, but they are on {x.device}. Use '
            'backend="torch", or start Python with TRITON_INTERPRET=1 to emulate the kernels.'
        )
    return _STAY
