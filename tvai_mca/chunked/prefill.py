"""Many queries, forward and backward: fused SDPA on blocks of sorted rows, and `dense` to boost."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.chunked import dense, fused
from tvai_mca.chunked.blocks import CPU, GPU, MANY_THREADS, Block, Fused, blocks, with_masks
from tvai_mca.chunked.order import Order, sort, unsort
from tvai_mca.chunked.pieces import Piece, pieces, rotated_inputs
from tvai_mca.chunked.products import widen
from tvai_mca.chunked.segments import Labels
from tvai_mca.plan import MAX_KEYS, Backward, Call, by_head

# The elements of q in one piece, whose sorted copies and results are held at once: on a GPU, and
# for each of a CPU's threads, in whose cache they should stay.
_GPU_PIECE, _PIECE = 2**22, 2**19


class _Work(NamedTuple):
    """A piece, with the blocks and the orders that its batch entries share."""

    piece: Piece
    blocks: tuple[Block, ...]
    query_order: Order | None
    key_order: Order | None


def forward(call: Call, lse: Tensor | None, fuse: bool = True) -> Tensor:
    """Return the output. `lse`, (B, H, Lq) in row order, is filled on a CPU or without `fuse`."""
    out = call.output()
    if lse is not None:
        lse.zero_()
    for piece, work, query_order, key_order in _schedule(call, "forward" if fuse else None):
        q, k, v = rotated_inputs(call, piece)
        q, k, v = sort(q, query_order), _sort_keys(k, key_order), _sort_keys(v, key_order)
        if not q.is_cpu:  # on some GPUs, SDPA meets grouped heads by writing the scores out
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        # A sorted q is a copy, whose rows can give way to their results.
        target = piece.of_queries(out) if query_order is None else q
        _zero_blind_rows(target, work)
        wide = [widen(x) for x in (k, v)] if any(b.written_out for b in work) else []
        for block in work:
            own_q = q[:, :, block.rows]
            own_lse = None if lse is None else piece.of_queries(lse)[:, :, block.rows]
            if block.written_out:
                scoring = _scoring(call, piece, block)
                result, _ = dense.forward(own_q, wide[0], wide[1], block.slots, scoring, own_lse)
            else:
                own_k, own_v = k[:, :, block.slots], v[:, :, block.slots]
                mask, causal = block.mask(q.device), block.kind == "causal"
                result, found = fused.forward(own_q, own_k, own_v, mask, causal, call.scale)
                if own_lse is not None and found is not None:
                    own_lse.copy_(found)
            target[:, :, block.rows] = result
        if query_order is not None:
            unsort(target, query_order, piece.of_queries(out))
    return out


def backward(call: Call, given: Backward) -> list[Tensor]:
    q, k, v, lse = call.q, call.k, call.v, given.saved
    d_inputs = [torch.empty_like(x) for x in (q, k, v)]
    d_tables = lse.new_zeros(*q.shape[:2], 2, k.shape[2]) if given.to_tables else None  # by slot
    for work in _schedule(call, "backward" if fused.can_differentiate(given) else None):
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
    q, k, v = rotated_inputs(call, piece, wide)
    q, k, v = sort(q, query_order), _sort_keys(k, key_order), _sort_keys(v, key_order)
    out, d_out = (sort(piece.of_queries(x), query_order).to(wide) for x in (given.out, given.d_out))
    idle = given.to_inputs and fused.leaves_threads_idle(k)
    if (copies := q.shape[1] // k.shape[1] if idle else 1) > 1:
        k, v = (x.repeat_interleave(copies, dim=1) for x in (k, v))
    # Rounding after RoPE would move some scores across zero, where the boost's slope jumps. But the
    # fused kernel needs q and k as the forward pass had them, to fit its log-sum-exp.
    unrounded = q, k
    if call.cos is not None:
        q, k = (x.to(call.q.dtype).to(wide) for x in unrounded)
    totals = [torch.zeros_like(x) for x in (q, k, v) if given.to_inputs]
    for block in work.blocks:
        rows, slots, boosted = block.rows, block.slots, block.kind == "boosted"
        if not (boosted or given.to_inputs):
            continue
        own_q, own_k = unrounded if block.written_out else (q, k)
        inputs = d_out[:, :, rows], own_q[:, :, rows], own_k[:, :, slots], v[:, :, slots]
        if block.written_out:
            d_lse = None if given.d_lse is None else piece.of_queries(given.d_lse)[:, :, rows]
            own = None if d_tables is None else piece.of_queries(d_tables)[..., slots]
            scoring = _scoring(call, piece, block)
            parts = dense.backward(
                *inputs, scoring, d_lse, own if boosted else None, given.to_inputs
            )
        else:
            saved = out[:, :, rows], piece.of_queries(given.saved)[:, :, rows]
            mask, causal = block.mask(q.device), block.kind == "causal"
            parts = fused.backward(*inputs, *saved, mask=mask, causal=causal, scale=call.scale)
        if given.to_inputs:
            for total, part, tokens in zip(totals, parts, (rows, slots, slots), strict=True):
                total[:, :, tokens].add_(part)
    if given.to_inputs:
        dq, dk, dv = totals
        unsort(dq, query_order, piece.of_queries(d_inputs[0]))
        for target, x in zip(d_inputs[1:], (dk, dv), strict=True):
            summed = x if copies == 1 else x.unflatten(1, (-1, copies)).sum(dim=2)
            unsort(summed, key_order, piece.of_keys(target))


def _schedule(call: Call, fuse: Fused) -> Iterator[_Work]:
    """Batch entries with the same plan go together."""
    plan, (batch, heads, n_queries, dim) = call.plan, call.q.shape
    _, kv_heads, n_keys, _ = call.k.shape
    tables = [t.int().numpy(force=True) for t in (*plan[:3], plan.forks) if t is not None]
    size, threads = max(heads // kv_heads * n_queries, n_keys) * dim, torch.get_num_threads()
    limit = threads * max(1, _PIECE // size) if call.q.is_cpu else _GPU_PIECE // size
    boost, fuse = call.n_segments > 0, fuse if call.softcap is None else None
    runs = itertools.groupby(range(batch), lambda b: [t[b].tobytes() for t in tables])
    for (rows, *_), run in runs:
        first, *rest = run
        fork = MAX_KEYS if plan.forks is None else int(tables[-1][first])
        sizes = CPU if (1 + len(rest)) * heads >= 2 * threads else MANY_THREADS
        work = blocks(rows, fork, boost, fuse, sizes if call.q.is_cpu else GPU, call.q.device)
        room = heads * n_queries * dim // 2  # for masks that all of an entry's pieces use
        if limit < kv_heads and sum(block.mask_size for block in work) <= room:
            work = tuple(with_masks(work, room, call.q.device))
        query_order = None if plan.query_order is None else Order.of(plan.query_order[first])
        key_order = None if plan.key_order is None else Order.of(plan.key_order[first, :n_keys])
        for piece in pieces(call, range(first, first + 1 + len(rest)), limit):
            yield _Work(piece, work, query_order, key_order)


def _scoring(call: Call, piece: Piece, block: Block) -> dense.Scoring:
    gain = bias = None
    if block.kind == "boosted" and call.plan.labels is not None:
        labels = Labels(call.plan.labels[piece.batch, None, None, block.slots])
        tables = (None if table is None else by_head(table) for table in (call.gains, call.biases))
        gain, bias = (None if x is None else labels.spread(x) for x in piece.of_scores(*tables))
    return dense.Scoring(call.scale, call.softcap, gain, bias, block.mask(call.q.device))


def _zero_blind_rows(target: Tensor, work: tuple[Block, ...]) -> None:
    """Those are the rows between the blocks."""
    firsts = [0, *(block.rows.stop for block in work)]
    for first, stop in zip(firsts, [*(b.rows.start for b in work), target.shape[2]], strict=True):
        if first < stop:
            target[:, :, first:stop] = 0


def _sort_keys(x: Tensor, order: Order | None) -> Tensor:
    """Every block reads the keys again, so a CPU gains by having a piece's close together."""
    strided = order is None and x.is_cpu and x.stride(2) != x.shape[3]
    return sort(x.contiguous() if strided else x, order)
