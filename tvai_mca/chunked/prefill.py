"""Many queries, forward and backward: fused SDPA on blocks of sorted rows, and `dense` to boost."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tvai_mca.chunked import dense
from tvai_mca.chunked.blocks import Block, blocks
from tvai_mca.chunked.pieces import Piece, pieces, rotated_inputs
from tvai_mca.plan import Call

# The elements of q in one piece, whose sorted copies and results are held at once.
_PIECE = 2**22
# Past this, the fused backward pass turns the rounding of its log-sum-exp into overflow.
_LARGEST_LSE = 2**10

# SDPA's CPU kernels, called directly because they exchange the log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def forward(call: Call, lse: Tensor | None) -> Tensor:
    out = torch.empty_like(call.q)
    if lse is not None:
        lse.zero_()
    for piece, work, query_order, key_order in _schedule(call):
        q, k, v = rotated_inputs(call, piece)
        q, k, v = _sort(q, query_order), _sort(k, key_order), _sort(v, key_order)
        if not q.is_cpu:  # on some GPUs, SDPA meets grouped heads by writing the scores out
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        target = piece.of_queries(out)
        if sum(len(block.start) for block in work) < q.shape[2]:
            target.zero_()
        for block in work:
            own_q, own_k, own_v = q[:, :, block.rows], k[:, :, block.slots], v[:, :, block.slots]
            bias, causal = block.bias(q), block.kind == "causal"
            if block.kind in ("boosted", "capped"):
                score = _gain(call, piece, block), call.scale, call.softcap
                result, _ = dense.forward(own_q, [own_k], [own_v], bias, *score)
            elif lse is not None and q.is_cpu:
                result, piece.of_queries(lse)[:, :, block.rows] = _flash(
                    own_q, own_k, own_v, is_causal=causal, attn_mask=bias, scale=call.scale
                )
            else:
                result = scaled_dot_product_attention(
                    own_q, own_k, own_v, bias, is_causal=causal, scale=call.scale, enable_gqa=True
                )
            _unsort(target, result, query_order, block.rows)
    return out


def backward(call: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the rotated q, the rotated k, and v."""
    dq, dk, dv = torch.zeros_like(call.q), torch.empty_like(call.k), torch.empty_like(call.v)
    fused = call.q.is_cpu and bool(lse.abs().max() < _LARGEST_LSE)
    for piece, work, query_order, key_order in _schedule(call, fused):
        # In float32, because the CPU kernel would sum 16-bit gradients in 16 bits.
        q, k, v = rotated_inputs(call, piece, lse.dtype)
        q, k, v = _sort(q, query_order), _sort(k, key_order), _sort(v, key_order)
        own_out, own_d_out = (
            _sort(piece.of_queries(x), query_order).to(lse.dtype) for x in (out, d_out)
        )
        unrounded = q, k
        if call.cos is not None:  # as the forward pass had them, whose `lse` must fit
            q, k = (x.to(call.q.dtype).to(lse.dtype) for x in unrounded)
        own_dk, own_dv = torch.zeros_like(k), torch.zeros_like(v)
        for block in work:
            rows, slots, bias = block.rows, block.slots, block.bias(q)
            written_out = block.kind in ("boosted", "capped") or not fused
            # Rounding would move some scores across zero, where the boost's slope jumps.
            own_q, own_k = unrounded if written_out else (q, k)
            inputs = own_d_out[:, :, rows], own_q[:, :, rows], own_k[:, :, slots], v[:, :, slots]
            if written_out:
                score = _gain(call, piece, block), call.scale, call.softcap
                parts = dense.backward(*inputs, bias, *score)
            else:
                saved = own_out[:, :, rows], piece.of_queries(lse)[:, :, rows]
                causal = block.kind == "causal"
                parts = _flash_backward(
                    *inputs, *saved, 0.0, causal, attn_mask=bias, scale=call.scale
                )
            _unsort(piece.of_queries(dq), parts[0], query_order, rows)
            own_dk[:, :, slots] += parts[1]
            own_dv[:, :, slots] += parts[2]
        _unsort(piece.of_keys(dk), own_dk, key_order, slice(None))
        _unsort(piece.of_keys(dv), own_dv, key_order, slice(None))
    return dq, dk, dv


def _schedule(
    call: Call, fused: bool = True
) -> Iterator[tuple[Piece, list[Block], Tensor | None, Tensor | None]]:
    """Each piece with its blocks, query order and key order. Like batch entries go together."""
    plan, (batch, heads, n_queries, dim) = call.plan, call.q.shape
    _, kv_heads, n_keys, _ = call.k.shape
    tables = [t.cpu().numpy() for t in plan[:3] if t is not None]
    limit = _PIECE // (max(heads // kv_heads * n_queries, n_keys) * dim)
    for _, run in itertools.groupby(range(batch), lambda b: [t[b].tobytes() for t in tables]):
        first, *rest = run
        boost, cap = call.gains is not None, call.softcap is not None
        work = list(blocks(tables[0][first], boost, cap, causal=fused))
        query_order = None if plan.query_order is None else plan.query_order[first].long()
        key_order = None if plan.key_order is None else plan.key_order[first, :n_keys].long()
        for piece in pieces(call, range(first, first + 1 + len(rest)), limit):
            yield piece, work, query_order, key_order


def _gain(call: Call, piece: Piece, block: Block) -> Tensor | None:
    if block.kind != "boosted" or call.gains is None or call.plan.labels is None:
        return None
    gains = call.gains if call.gains.ndim == 1 else call.gains[piece.batch]
    return dense.slot_gains(gains, call.plan.labels[piece.batch, block.slots])[:, None, None]


def _sort(x: Tensor, order: Tensor | None) -> Tensor:
    """The tokens of `x` in `order`, with the unit last stride that the fused kernels assume."""
    if order is not None:
        x = x.index_select(2, order)
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def _unsort(target: Tensor, x: Tensor, order: Tensor | None, rows: slice) -> None:
    if order is None:
        target[:, :, rows] = x
    else:
        target[:, :, order[rows]] = x.to(target.dtype)
