"""Which tiles a program visits, and which of them need a mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tvai_mca.kernels.tables import load_rows
from tvai_mca.kernels.tiles import Tiles
from tvai_mca.plan import Call

_NEVER = tl.constexpr(2**30)
_HEADS_TOGETHER = tl.constexpr(8)
_SCAN = tl.constexpr(1024)


class Span(NamedTuple):
    """A program works on [start, stop), and needs no mask in [full_start, full_stop)."""

    start: Any
    stop: Any
    full_start: Any
    full_stop: Any


class Tile(NamedTuple):
    """One turn of a loop over slots or rows.

    first: the first of them.
    valid: which of them may be loaded. None if all may.
    edge: whether the scores need a mask. It may be known only at run time.
    done: those before this one belong to an earlier turn. None if none does.
    """

    first: Any
    valid: Any
    edge: Any
    done: Any


@triton.jit
def locate(n_tiles, HEADS: tl.constexpr):
    """This program's batch entry, head and tile, on a one-axis grid (the others end at 65,535).

    A few heads advance through their tiles together: their keys stay in L2, and the launch ends
    on every head's last tiles, which callers make the shortest.
    """
    program = tl.program_id(0)
    n_heads = tl.num_programs(0) // n_tiles
    head, tile = tl.swizzle2d(
        program // n_tiles, program % n_tiles, n_heads, n_tiles, _HEADS_TOGETHER
    )
    return head // HEADS, head % HEADS, tile


@triton.jit
def entry_rows(pages, position, n_queries):
    """The entry at a position in the batch, and the range of its rows."""
    batch, first, stop = position, tl.zeros_like(position), n_queries
    if pages is not None:
        batch = tl.load(pages.entries + position)
        first, stop = tl.load(pages.starts + position), tl.load(pages.starts + position + 1)
    return batch, first, stop


def count_row_tiles(call: Call, tiles: Tiles) -> int:
    """The programs that `locate_rows` needs for each head."""
    batch, _, n_rows = call.plan.rows.shape
    if (pages := call.pages) is None:
        return batch * tiles.count_m(n_rows)
    n_chunks = len(pages.entries) - pages.n_steps
    return n_rows // tiles.block_m - pages.step_rows // tiles.block_m + n_chunks


@triton.jit
def _first_tile(pages, position, SPEC: tl.constexpr):
    """Numbered so, a ragged batch's tiles need no table, and an entry has at most one too many."""
    return tl.load(pages.starts + position) // SPEC.block_m + position


@triton.jit
def locate_rows(pages, first_chunk, n_entries, n_queries, SPEC: tl.constexpr):
    """This program's batch entry, head and rows, and which of those exist.

    The last rows see most. So they start first, and tiles count back from them, which leaves the
    tile that is not full with the least to do.
    """
    if pages is None:
        position, head, tile = locate(tl.cdiv(n_queries, SPEC.block_m), SPEC.heads)
    else:
        _, head, tile = locate(tl.num_programs(0) // SPEC.heads, SPEC.heads)
        tile = _first_tile(pages, n_entries, SPEC) - 1 - tile
        position, later = first_chunk, n_entries
        while position + 1 < later:
            middle = (position + later) // 2
            reached = _first_tile(pages, middle, SPEC) <= tile
            position, later = tl.where(reached, middle, position), tl.where(reached, later, middle)
        tile = _first_tile(pages, position + 1, SPEC) - 1 - tile
    batch, first, stop = entry_rows(pages, position, n_queries)
    index = stop - (tile + 1) * SPEC.block_m + tl.arange(0, SPEC.block_m)
    return batch, head, index, index >= first


@triton.jit
def key_span(start, stop, fork):
    """The slots that any of these rows sees, and that all see. Rows that see none do not count."""
    live = start < stop
    last = tl.max(tl.where(live, stop, 0))
    first = tl.minimum(tl.min(tl.where(live, start, _NEVER)), last)
    full_stop = tl.min(tl.where(live, fork, last))
    return Span(first, last, tl.max(tl.where(live, start, first)), full_stop)


@triton.jit
def row_span(tables, first_slot, last_slot):
    """The rows that see any of slots [first_slot, last_slot), and those that see all.

    Also returns the first of those rows that is boosted (a huge number if none is), and the first
    and the end of the slots that those rows see.
    """
    never, zero = tl.full((), _NEVER, tl.int32), tl.zeros((), tl.int32)
    first, last, full_first, full_last, n_full = never, zero, never, zero, zero
    first_boosted, seen_start, seen_stop = never, never, zero
    for base in range(0, tables.n_queries, _SCAN):
        index = base + tl.arange(0, _SCAN)
        rows = load_rows(tables, index, index < tables.n_queries)
        some = tl.maximum(rows.start, first_slot) < tl.minimum(rows.stop, last_slot)
        full = (rows.start <= first_slot) & (rows.stop >= last_slot)
        first = tl.minimum(first, tl.min(tl.where(some, index, _NEVER)))
        last = tl.maximum(last, tl.max(tl.where(some, index + 1, 0)))
        full_first = tl.minimum(full_first, tl.min(tl.where(full, index, _NEVER)))
        full_last = tl.maximum(full_last, tl.max(tl.where(full, index + 1, 0)))
        boosted = tl.where(some & rows.boosted, index, _NEVER)
        first_boosted = tl.minimum(first_boosted, tl.min(boosted))
        seen_start = tl.minimum(seen_start, tl.min(tl.where(some, rows.start, _NEVER)))
        seen_stop = tl.maximum(seen_stop, tl.max(tl.where(some, rows.stop, 0)))
        n_full += tl.sum(full.to(tl.int32))
    first = tl.minimum(first, last)
    unbroken = n_full == full_last - full_first
    full_first, full_last = tl.where(unbroken, full_first, first), tl.where(unbroken, full_last, 0)
    return Span(first, last, full_first, full_last), first_boosted, seen_start, seen_stop


@triton.jit
def uniform(x, SPEC: tl.constexpr):
    """Return the int32 `x`, which all threads share, in a way that lets ptxas prove it.

    Otherwise a loop bounded by a reduction moves 25 values to uniform registers per iteration.
    """
    if SPEC.ptx:
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        x = tl.inline_asm_elementwise(shuffle, "=r,r", [x], tl.int32, is_pure=False, pack=1)
    return x


@triton.constexpr_function
def stages(indirect, depth):
    """Triton divides the prefetch distance among a load and the `indirect` ones that address it."""
    return (indirect + 1) * (depth - 1) + 1


@triton.constexpr_function
def lookups(sorted_keys, paged, labelled):
    """The longest chain of loads that leads to a key, or to its gain."""
    return max(sorted_keys + paged, labelled)


@triton.jit
def walk(
    STEP: tl.constexpr,
    GAVE_UP: tl.constexpr,
    start,
    context,
    span,
    BLOCK: tl.constexpr,
    INDIRECT: tl.constexpr,
    BOOST: tl.constexpr,
    SPEC: tl.constexpr,
):
    """Fold `STEP(state, context, tile, BOOST, SPEC)` over `span`'s tiles, from `start`.

    Tiles that need no mask run first, in a loop of their own. If `GAVE_UP(state)` then holds, the
    masked loop starts over and takes them too. Tiles count from the span's start, so left padding
    costs no masked tile. `INDIRECT` is as in `stages`.
    """
    n_leading = tl.cdiv(span.full_start - span.start, BLOCK)
    n_full = uniform(tl.maximum((span.full_stop - span.start) // BLOCK - n_leading, 0), SPEC)
    state, first = start, span.start + n_leading * BLOCK
    # Triton 3.6's ptxas serialises the forward kernel's products if a loop can run zero times.
    # The backward kernels lose by a guard: dkdv spills, or is serialised in its turn.
    UNGUARDED: tl.constexpr = GAVE_UP is None
    if UNGUARDED or n_full > 0:
        for i in tl.range(n_full, num_stages=stages(INDIRECT, SPEC.stages)):
            state = STEP(state, context, Tile(first + i * BLOCK, None, False, None), BOOST, SPEC)
        if GAVE_UP is not None:  # noqa: SIM102
            if uniform(GAVE_UP(state), SPEC) > 0:
                state, n_full = start, 0
    n_edge = uniform(tl.cdiv(span.stop - span.start, BLOCK) - n_full, SPEC)
    if UNGUARDED or n_edge > 0:
        for i in tl.range(n_edge, num_stages=stages(INDIRECT, SPEC.stages)):
            edge = span.start + tl.where(i < n_leading, i, i + n_full) * BLOCK
            valid = edge + tl.arange(0, BLOCK) < span.stop
            state = STEP(state, context, Tile(edge, valid, True, None), BOOST, SPEC)
    return state


@triton.jit
def walk_keys(WALK: tl.constexpr, state, context, span, tables, rows, SPEC: tl.constexpr):
    """`WALK` the keys that `rows` see. Only a tile that holds a boosted row runs the boost."""
    PLAIN: tl.constexpr = lookups(tables.plan.key_order is not None, tables.pages is not None, 0)
    BOOSTED: tl.constexpr = lookups(PLAIN, 0, not SPEC.late)  # a late loop's gains feed no product
    if tables.gains is None:
        state = WALK(state, context, span, PLAIN, False, SPEC)
    elif uniform(tl.max(rows.boosted.to(tl.int32)), SPEC) > 0:
        state = WALK(state, context, span, BOOSTED, True, SPEC)
    else:
        state = WALK(state, context, span, PLAIN, False, SPEC)
    return state
