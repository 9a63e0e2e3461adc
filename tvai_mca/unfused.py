"""A planned call on the eager reference: what a model runs under `backend="reference"`."""

import torch
from torch import Tensor

from tvai_mca.plan import Call, by_head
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
    rows = plan.rows.long()
    if plan.query_order is not None:
        rows = rows.gather(2, plan.query_order.argsort()[:, None].expand_as(rows))
    start, stop, boosted, fork = rows[..., None].unbind(dim=1)

    # The slot of each column: the keys that are written so far, then the tail.
    n_keys = max(1, int(stop.max()))
    slots = torch.arange(n_keys, device=q.device).expand(len(q), -1)
    if plan.key_order is not None:
        n_keys = int(plan.key_order[:, :n_keys].max()) + 1
        slots = plan.key_order.argsort()[:, :n_keys]
    k, v = k[:, :, :n_keys], v[:, :, :n_keys]
    visible = (start <= slots[:, None]) & (slots[:, None] < fork)
    if call.tail_k is not None and call.tail_v is not None:
        n_tail = int((stop - fork).max())
        tail = fork.amin(dim=1) + torch.arange(n_tail, device=q.device)
        k = torch.cat([k, call.tail_k[:, :, :n_tail].to(q.dtype)], dim=2)
        v = torch.cat([v, call.tail_v[:, :, :n_tail].to(q.dtype)], dim=2)
        sees_tail = (start.maximum(fork) <= tail[:, None]) & (tail[:, None] < stop)
        slots, visible = torch.cat([slots, tail], dim=1), torch.cat([visible, sees_tail], dim=2)

    def of_pairs(table: Tensor | None) -> Tensor | None:
        if table is None or plan.labels is None:
            return None
        padded = torch.nn.functional.pad(by_head(table), (1, 0)).expand(len(q), -1, -1)
        labels = plan.labels.gather(1, slots).long()[:, None].expand(-1, padded.shape[1], -1)
        return boosted[:, None] * padded.gather(2, labels).to(q.dtype)[:, :, None]

    g, b = of_pairs(call.gains), of_pairs(call.biases)
    return dense_attention(q, k, v, visible[:, None], g, call.scale, call.softcap, b)
