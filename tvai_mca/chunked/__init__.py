"""The PyTorch backend, for CPUs and Apple GPUs. Its memory is linear in the sequence length."""

import contextlib

import torch
from torch import Tensor

from tvai_mca.chunked import prefill
from tvai_mca.chunked.decode import decode
from tvai_mca.chunked.rope import rotate
from tvai_mca.plan import DECODE_QUERIES, Call

__all__ = ["backward", "forward", "rotate"]


def forward(call: Call, lse: Tensor | None, sums: Tensor | None = None) -> Tensor:
    with _without_autocast(call.q):
        if lse is None and call.q.shape[2] <= DECODE_QUERIES:
            return decode(call, sums)
        return prefill.forward(call, lse)


def backward(call: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with _without_autocast(call.q):
        return prefill.backward(call, out, lse, d_out)


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    device = x.device.type
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()
