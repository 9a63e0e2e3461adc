"""Many queries, forward and backward: fused SDPA on blocks of sorted rows, and `dense` to boost."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tvai_mca.chunked import dense
from tvai_mca.chunked.blocks import Block, blocks
from tvai_mca.chunked.pieces import Piece, pieces, rotated_inputs
from tvai_mca.chunked.products import widen
from tvai_mca.chunked.segments import Labels
from tvai_mca.plan import MAX_KEYS, Backward, Call, by_head

# The elements of q in one piece, whose sorted copies and results are held at once.
_PIECE = 2**22
# Past this, the fused backward pass turns the rounding of its log-sum-exp into overflow.
_LARGEST_LSE = 2**10

# SDPA's CPU kernels, called directly because they exchange the log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Work(NamedTuple):
    """A piece, with the blocks and the orders that its batch entries share."""

    piece: Piece
    blocks: list[Block]
    query_order: Tensor | None  # int64 (Lq,)
    key_order: Tensor | None  # int64 (Lk,)


def forward(call: Call, lse: Tensor | None, fused: bool = True) -> Tensor:
    """Return the output. `lse`, (B, H, Lq) in row order, is filled on a CPU or if not `fused`."""
    out = torch.empty_like(call.q)
    if lse is not None:
        lse.zero_()
    for piece, work, query_order, key_order in _schedule(call, fused):
        q, k, v = rotated_inputs(call, piece)
        q, k, v = _sort(q, query_order), _sort(k, key_order), _sort(v, key_order)
        if not q.is_cpu:  # on some GPUs, SDPA meets grouped heads by writing the scores out
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        target = piece.of_queries(out)
        if sum(len(block.start) for block in work) < q.shape[2]:
            target.zero_()
        wide = [widen(x) for x in (k, v)] if any(b.written_out for b in work) else []
        for block in work:
            own_q, causal = q[:, :, block.rows], block.kind == "causal"
            own_k, own_v = k[:, :, block.slots], v[:, :, block.slots]
            own_lse = None if lse is None else piece.of_queries(lse)[:, :, block.rows]
            if block.written_out:
                scoring = _scoring(call, piece, block, wide[0])
                result, _ = dense.forward(own_q, wide[0], wide[1], block.slots, scoring, own_lse)
            elif own_lse is not None and q.is_cpu:
                result, own_lse[:] = _flash(
                    own_q, own_k, own_v, is_causal=causal, attn_mask=block.mask(q), scale=call.scale
                )
            else:
                result = scaled_dot_product_attention(
                    own_q, own_k, own_v, block.mask(q), 0, causal, scale=call.scale, enable_gqa=True
                )
            _unsort(target, result, query_order, block.rows)
    return out


def backward(call: Call, given: Backward) -> list[Tensor]:
    q, k, v, lse = call.q, call.k, call.v, given.saved
    d_inputs = [torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)]
    d_tables = lse.new_zeros(*q.shape[:2], 2, k.shape[2]) if given.to_tables else None  # by slot
    fused = q.is_cpu and given.d_lse is None and bool(lse.abs().max() < _LARGEST_LSE)
    for work in _schedule(call, fused):
        _backward(call, given, work, d_inputs, d_tables)
    gradients = d_inputs if given.to_inputs else []
    if d_tables is not None and call.plan.labels is not None:
        labels = Labels(call.plan.labels[:, None, None, : k.shape[2]])
        gradients.append(labels.collect(d_tables, call.n_segments))
    return gradients


def _backward(
    call: Call, given: Backward, work: _Work, d_inputs: list[Tensor], d_tables: Tensor | None
) -> None:
    """Fill one piece of `d_inputs` and `d_tables`."""
    (piece, _, query_order, key_order), wide = work, given.saved.dtype
    # In float32, because the CPU kernel would sum 16-bit gradients in 16 bits.
    q, k, v = rotated_inputs(call, piece, wide)
    q, k, v = _sort(q, query_order), _sort(k, key_order), _sort(v, key_order)
    out, d_out = (
        _sort(piece.of_queries(x), query_order).to(wide) for x in (given.out, given.d_out)
    )
    # Rounding after RoPE would move some scores across zero, where the boost's slope jumps. But the
    # fused kernel needs q and k as the forward pass had them, to fit its log-sum-exp.
    unrounded = q, k
    if call.cos is not None:
        q, k = (x.to(call.q.dtype).to(wide) for x in unrounded)
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    for block in work.blocks:
        rows, slots, boosted = block.rows, block.slots, block.kind == "boosted"
        if not (boosted or given.to_inputs):
            continue
        own_q, own_k = unrounded if block.written_out else (q, k)
        inputs = d_out[:, :, rows], own_q[:, :, rows], own_k[:, :, slots], v[:, :, slots]
        if block.written_out:
            d_lse = None if given.d_lse is None else piece.of_queries(given.d_lse)[:, :, rows]
            own = None if d_tables is None else piece.of_queries(d_tables)[..., slots]
            scoring = _scoring(call, piece, block, k)
            parts = dense.backward(
                *inputs, scoring, d_lse, own if boosted else None, given.to_inputs
            )
        else:
            saved = out[:, :, rows], piece.of_queries(given.saved)[:, :, rows]
            causal = block.kind == "causal"
            parts = _flash_backward(
                *inputs, *saved, 0.0, causal, attn_mask=block.mask(q), scale=call.scale
            )
        if given.to_inputs:
            _unsort(piece.of_queries(d_inputs[0]), parts[0], query_order, rows)
            dk[:, :, slots].add_(parts[1])
            dv[:, :, slots].add_(parts[2])
    if given.to_inputs:
        _unsort(piece.of_keys(d_inputs[1]), dk, key_order, slice(None))
        _unsort(piece.of_keys(d_inputs[2]), dv, key_order, slice(None))


def _schedule(call: Call, fused: bool) -> Iterator[_Work]:
    """Batch entries with the same plan go together."""
    plan, (batch, heads, n_queries, dim) = call.plan, call.q.shape
    _, kv_heads, n_keys, _ = call.k.shape
    tables = [t.cpu().numpy() for t in (*plan[:3], plan.forks) if t is not None]
    limit = _PIECE // (max(heads // kv_heads * n_queries, n_keys) * dim)
    boost, fused = call.n_segments > 0, fused and call.softcap is None
    for _, run in itertools.groupby(range(batch), lambda b: [t[b].tobytes() for t in tables]):
        first, *rest = run
        fork = MAX_KEYS if plan.forks is None else int(tables[-1][first])
        work = list(blocks(tables[0][first], fork, boost, fused, call.q.is_cpu))
        query_order = None if plan.query_order is None else plan.query_order[first].long()
        key_order = None if plan.key_order is None else plan.key_order[first, :n_keys].long()
        for piece in pieces(call, range(first, first + 1 + len(rest)), limit):
            yield _Work(piece, work, query_order, key_order)


def _scoring(call: Call, piece: Piece, block: Block, like: Tensor) -> dense.Scoring:
    gain = bias = None
    if block.kind == "boosted" and call.plan.labels is not None:
        labels = Labels(call.plan.labels[piece.batch, None, None, block.slots])
        tables = (None if table is None else by_head(table) for table in (call.gains, call.biases))
        gain, bias = (None if x is None else labels.spread(x) for x in piece.of_scores(*tables))
    return dense.Scoring(call.scale, call.softcap, gain, bias, block.mask(like))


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
