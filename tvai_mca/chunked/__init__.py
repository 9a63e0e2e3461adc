"""The PyTorch backend, for CPUs and Apple GPUs. Its memory is linear in the sequence length."""

import contextlib

import torch
from torch import Tensor

from tvai_mca.chunked import decode, fused, prefill, short
from tvai_mca.chunked.rope import rotate
from tvai_mca.plan import DECODE_QUERIES, Backward, Call

__all__ = ["backward", "forward", "log_sum_exp", "rotate"]


def forward(call: Call, saved: Tensor | None, sums: Tensor | None = None) -> Tensor:
    if torch.is_autocast_enabled(call.q.device.type):
        with _without_autocast(call.q):
            return forward(call, saved, sums)
    call.write()
    if saved is None and call.q.shape[2] <= DECODE_QUERIES:
        return decode.forward(call, sums)
    return (short if short.suits(call) else prefill).forward(call, saved)


def log_sum_exp(call: Call, saved: Tensor) -> Tensor:
    if not call.q.is_cpu:  # where SDPA keeps it to itself
        with _without_autocast(call.q):
            prefill.forward(call, saved, fuse=False)
    return saved


def backward(call: Call, given: Backward) -> list[Tensor]:
    with _without_autocast(call.q):
        at_once = short.suits(call) and not fused.leaves_threads_idle(call.k)
        if at_once and fused.can_differentiate(given):
            return short.backward(call, given)
        return prefill.backward(call, given)


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    device = x.device.type
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()
