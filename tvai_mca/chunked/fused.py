"""PyTorch's fused attention, for rows that take neither a boost nor a cap."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tvai_mca.plan import Backward

# Past this, the backward pass turns the rounding of its log-sum-exp into overflow.
_LARGEST_LSE = 2**10

# SDPA's CPU kernels, called directly because they exchange the log-sum-exp.
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor | None]:
    """The output, and on a CPU the log-sum-exp. `mask` is additive and float32."""
    mask = _as_read(mask, q)
    if q.is_cpu:
        return _forward(q, k, v, is_causal=causal, attn_mask=mask, scale=scale)
    out = scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)
    return out, None


def backward(*tensors: Tensor, mask: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
    """dq, dk and dv, from d_out, q, k, v, the output and the log-sum-exp.

    They must be in float32 or wider, because the kernel would sum 16-bit gradients in 16 bits.
    """
    return [*_backward(*tensors, 0.0, causal, attn_mask=_as_read(mask, tensors[0]), scale=scale)]


def can_differentiate(given: Backward) -> bool:
    lse = given.saved
    return lse.is_cpu and given.d_lse is None and float(lse.abs().max()) < _LARGEST_LSE


def leaves_threads_idle(k: Tensor) -> bool:
    """The backward pass gives each key head to one thread, if there are several heads."""
    return k.is_cpu and 1 < k.shape[0] * k.shape[1] < torch.get_num_threads()


def readable(x: Tensor) -> Tensor:
    """The kernels assume a last stride of 1."""
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def _as_read(mask: Tensor | None, q: Tensor) -> Tensor | None:
    """The CPU kernel reads the mask in the dtype of its sums, and a GPU's in that of q."""
    return mask if mask is None or (q.is_cpu and q.itemsize <= 4) else mask.to(q.dtype)
