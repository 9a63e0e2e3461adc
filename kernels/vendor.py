"""A causal prefill by cuDNN, with its few boosted rows redone by the decode kernel.

cuDNN can beat our kernel on long prompts, but it builds a plan for each new length. So this path
runs only where the tuner has timed it and found that it wins.
"""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakTensorKeyDictionary

from tvai_mca.checks import execution_mode
from tvai_mca.kernels.decode import decode
from tvai_mca.plan import BOOSTED, DECODE_QUERIES, START, STOP, Call, Plan

# The leading rows of a plan that are plain causal attention. The host waits for this once a plan.
_plain_rows = WeakTensorKeyDictionary()


def vendor_prefill(call: Call) -> Tensor | None:
    """Return the output, or None if cuDNN cannot serve this call."""
    q, k, v, plan = call.q, call.k, call.v, call.plan
    special = plan.query_order, plan.key_order, call.cos, call.softcap
    if any(x is not None for x in special) or q.shape[2] != k.shape[2]:
        return None
    if execution_mode(q.device) != "eager":  # a graph may be replayed on another plan
        return None
    if q.is_cuda and not can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, True, True)):
        return None
    if plan.rows not in _plain_rows:
        _plain_rows[plan.rows] = _count_plain(plan)
    n_plain = _plain_rows[plan.rows]
    if q.shape[2] - n_plain > DECODE_QUERIES:
        return None

    out = _causal(q, k, v, call.scale)
    if out.stride() != torch.empty_like(q, device="meta").stride():  # the operator promises these
        out = torch.empty_like(q).copy_(out)
    if (call.n_segments or plan.forks is not None) and n_plain < q.shape[2]:
        last = plan._replace(rows=plan.rows[:, :, n_plain:].contiguous())
        decode(call._replace(q=q[:, :, n_plain:], plan=last), out[:, :, n_plain:], None, None)
    return out


def _count_plain(plan: Plan) -> int:
    """The number of rows before the first boosted one or twin, or 0 unless all are causal."""
    rows, special = plan.rows, plan.rows[:, BOOSTED] != 0
    stairs = torch.arange(1, rows.shape[2] + 1, device=rows.device)
    if plan.forks is not None:
        special |= stairs > plan.forks[:, None] + 1
    causal = ((rows[:, START] == 0) & (rows[:, STOP] == stairs)).all()
    return int(causal * (special.any(dim=0).cumsum(dim=0) == 0).sum())


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if not q.is_cuda:  # in the interpreter
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    # Not through `sdpa_kernel`, whose switches every thread shares.
    cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
    return cudnn(q, k, v, None, False, is_causal=True, scale=scale)[0]
