"""A planned call on the eager reference: what a model runs under `backend="reference"`."""

import torch
from torch import Tensor

from tvai_mca.plan import Call, by_head, in_branch
from tvai_mca.reference import dense_attention, without_autocast


def unfused_attention(call: Call) -> Tensor:
    """`eager_call` in float32 or wider."""
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    with without_autocast(call.q):
        wide = call._replace(q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype))
        return eager_call(wide).to(call.q.dtype)


def eager_call(call: Call) -> Tensor:
    """Write the plan out for every query and key, and attend in the dtype of q. Takes no RoPE."""
    q, k, v, plan = call.q, call.k, call.v, call.plan
    start, stop, boosted = plan.rows_by_query()[..., None].unbind(dim=1)

    # The slot of each key that is written so far.
    n_keys = max(1, int(stop.max()))
    slots = torch.arange(n_keys, device=q.device).expand(len(q), -1)
    if plan.key_order is not None:
        n_keys = int(plan.key_order[:, :n_keys].max()) + 1
        slots = plan.key_order.argsort()[:, :n_keys]
    k, v = k[:, :, :n_keys], v[:, :, :n_keys]
    visible = (start <= slots[:, None]) & (slots[:, None] < stop)
    if plan.forks is not None:
        visible &= in_branch(slots[:, None], stop, plan.forks[:, None, None])

    def of_pairs(table: Tensor | None) -> Tensor | None:
        if table is None or plan.labels is None:
            return None
        padded = torch.nn.functional.pad(by_head(table), (1, 0)).expand(len(q), -1, -1)
        labels = plan.labels.gather(1, slots).long()[:, None].expand(-1, padded.shape[1], -1)
        return boosted[:, None] * padded.gather(2, labels).to(q.dtype)[:, :, None]

    g, b = of_pairs(call.gains), of_pairs(call.biases)
    return dense_attention(q, k, v, visible[:, None], g, call.scale, call.softcap, b)
