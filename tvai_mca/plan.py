"""The form in which every backend reads a mask and a boost.

Once keys are sorted by position, with padding at the ends, each query sees one unbroken range of
them. An index into that sorted order is a *slot*. Causal, MCA and padded masks all reduce to a
range of slots per query, as do sliding windows and bidirectional blocks, so the backends know one
mechanism and no mask by name.

Contrastive decoding runs two branches, which have the same keys up to the *fork*. From there on
each token has two slots, the plain branch's and then its twin, and a row sees every second one,
counted back from its own:

    slot          0   1   2   3   4   5   6   7   8
    key          p0  p1  p2  p3  p3' g0  g0' g1  g1'
    g1 sees       x   x   x   x   .   x   .   x
    g1' sees      x   x   x   .   x   .   x   .   x
                              ^ fork
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

# Up to this many queries, a call is a decode step: it is bound by reading the keys.
DECODE_QUERIES = 16

# Limits far above real use, which keep every index in 32 bits.
MAX_KEYS = 2**24
MAX_SEGMENTS = 2**16

# The planes of `Plan.rows`.
START, STOP, BOOSTED = range(3)
PLANES = 3

# A decode step can also return each boosted row's weight on labels 0 to SUMMED_LABELS - 1.
SUMMED_LABELS = 4

_FIRST, _LAST = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max

Index = TypeVar("Index", bound=Any)  # an integer, or an array or tensor of them


class Plan(NamedTuple):
    """Contiguous int32 tables, built once per forward pass and read by every layer.

    rows: (B, PLANES, Lq). A row sees slots START <= slot < STOP, and takes the boost if BOOSTED.
    query_order: (B, Lq), the query of each row. None if rows are in query order.
    key_order: (B, T >= Lk), the key in each slot. None if slots are in key order.
    labels: (B, T), each slot's segment, counted from 1; 0 if it has none. It may be uint8.
    forks: (B,), the slot from which two branches take turns. None if there is one branch.
    """

    rows: Tensor
    query_order: Tensor | None = None
    key_order: Tensor | None = None
    labels: Tensor | None = None
    forks: Tensor | None = None

    def to(self, device: torch.device) -> "Plan":
        """Return the plan on `device`."""
        return Plan._make(None if table is None else table.to(device) for table in self)

    def rows_by_query(self) -> Tensor:
        if self.query_order is None:
            return self.rows
        return self.rows.gather(2, self.query_order.argsort()[:, None].expand_as(self.rows))


class Fresh(NamedTuple):
    """The queries' own keys and values, which a call puts in the cache before it attends.

    k, v: (B, Hkv, Lq, D).
    columns: (Lq,), the index that each has among its entry's keys. In a paged call, -1 is none.
    """

    k: Tensor
    v: Tensor
    columns: Tensor


class Pages(NamedTuple):
    """A ragged batch on a paged cache, as a server has it. Its tensors are int32.

    The call's k and v are then (pages, Hkv, page size, D). Its queries and rows are laid end to
    end as one batch entry, while its other tables have an entry for every sequence that the server
    can hold. The batch has n of those, decode steps first:

        rows      | 0   1 | 2 | 3   4   5   6 |      starts  = [0, 2, 3, 7]
        entry     |   5   | 0 |       2       |      entries = [5, 0, 2]
                  '-- steps --' '--- chunk ---'      n_steps = 2, step_rows = 3

    table: (B, P), the block table: the page that holds each run of an entry's keys.
    entries, starts: (n,) and (n + 1,).
    n_steps, step_rows: the count of the decode steps, and of their rows. Each has one or two, and
        reads no key that another entry brings in the same call.
    most_keys: no entry has more. It only decides how the work is split.
    """

    table: Tensor
    entries: Tensor
    starts: Tensor
    n_steps: int
    step_rows: int
    most_keys: int


class Call(NamedTuple):
    """One layer's checked arguments, as a backend receives them.

    gains, biases: the *tables* of g and b in s' = s + g·|s| + b. Each is contiguous float32, of
        shape (S,), (B or 1, S) or (B or 1, H, S), and is given only if the plan has labels.
    softcap: c in s = c·tanh(s / c), which comes before the boost.
    fresh, pages: for inference on a cache, which holds rotated keys.
    out: room for the output, which a backend may use. A paged call must have it.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    plan: Plan
    scale: float
    gains: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    softcap: float | None = None
    biases: Tensor | None = None
    fresh: Fresh | None = None
    pages: Pages | None = None
    out: Tensor | None = None

    def output(self) -> Tensor:
        return torch.empty_like(self.q) if self.out is None else self.out

    def write(self) -> None:
        """Put any fresh keys and values in an unpaged cache."""
        if self.fresh is not None:
            k, v, columns = self.fresh
            self.k.index_copy_(2, columns, k)
            self.v.index_copy_(2, columns, v)

    def written(self) -> "Call":
        """`write`, and return what is left to do."""
        self.write()
        return self if self.fresh is None else self._replace(fresh=None)

    @property
    def n_segments(self) -> int:
        """S, or 0 if the call boosts nothing."""
        table = self.biases if self.gains is None else self.gains
        return 0 if table is None else table.shape[-1]


class Backward(NamedTuple):
    """What a backend's backward pass takes beside the `Call`.

    It returns dq, dk and dv if `to_inputs`, with q and k taken as rotated. If `to_tables`, the
    gradients of gains and biases follow, as one tensor of (B, H, 2, S).

    out, d_out: (B, H, Lq, D), the output and its gradient.
    saved: (B, H, Lq), the log-sum-exp in the plan's row order, in the backend's own form.
    d_lse: (B, H, Lq), contiguous and in that order: the gradient of the natural log-sum-exp.
    """

    out: Tensor
    saved: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None
    to_inputs: bool = True
    to_tables: bool = False


def by_head(table: Tensor) -> Tensor:
    """View a `Call`'s table as (B or 1, H or 1, S)."""
    return table if table.ndim == 3 else table.view(-1, 1, table.shape[-1])


class Window(NamedTuple):
    """A token sees the last `size` places, or if `chunked` its own chunk of that many."""

    size: int
    chunked: bool = False


class Fork(NamedTuple):
    """The tokens from this slot on have twins. `twins` is (B or 1, Lq): True for their queries."""

    slot: int
    twins: Tensor


def spread(index: Index, fork: Any) -> Index:
    """Where a token's key is once the twins are put in. Its twin's comes next."""
    return index + (index > fork) * (index - fork)


def unspread(index: Index, fork: Any) -> tuple[Index, Index]:
    """The token whose key is at `index`, and whether that is its twin's."""
    past = (index > fork) * (index - fork)
    return index - (past + 1) // 2, past % 2 == 1


def in_branch(slots: Index, stop: Any, fork: Any) -> Index:
    """Whether these slots belong to the branch of a row that ends at `stop`."""
    return (slots < fork) | ((stop - slots) % 2 == 1)


class Keys(NamedTuple):
    """What decides which token sees which. Every `Plan` is built from one. Each field is (B, Lk).

    levels: int64. Token i sees token j iff levels[j] <= levels[i] and j is real.
    real: False for padding.
    labels: each token's segment, counted from 1; 0 if it has none.
    places: what a window counts; by default the levels. They must not fall as levels rise.
    origins: the place at which each token's sample begins, where a row holds several samples.
    unbounded: True for tokens that see their whole level, however short the window.
    """

    levels: Tensor
    real: Tensor
    labels: Tensor | None = None
    places: Tensor | None = None
    origins: Tensor | None = None
    unbounded: Tensor | None = None

    def is_sorted(self) -> Tensor:
        """Whether the keys are already in slot order, as a boolean scalar."""
        rank = self._rank(self.levels, keep_trailing=True)
        return (rank[:, 1:] >= rank[:, :-1]).all()

    def slot_order(self) -> Tensor:
        """(B, Lk): the key in each slot, as `plan` sorts them."""
        return self._rank(self.levels, keep_trailing=False).argsort(stable=True)

    def plan(
        self,
        boosted: Tensor,
        *,
        sort: bool,
        queries: Tensor | None = None,
        window: Window | None = None,
        fork: Fork | None = None,
    ) -> Plan:
        """Plan the attention of Lq tokens, without reading any value on the host.

        `boosted` is (B, Lq). `sort` may be False where `is_sorted` holds, which spares the backends
        a gather. `queries` holds each query's token, (B, Lq); by default they are the last Lq.
        With a `fork`, the plan is for keys that are stored as `spread` says.
        """
        n_keys, n_queries = self.levels.shape[1], boosted.shape[1]
        rank, labels = self._rank(self.levels, keep_trailing=not sort), self.labels
        key_order = query_order = None
        if sort:
            rank, key_order = rank.sort(stable=True)
            labels = None if labels is None else labels.gather(1, key_order)

        def of_queries(x: Tensor) -> Tensor:
            own = x[:, n_keys - n_queries :] if queries is None else x.gather(1, queries)
            return own.contiguous()

        start = (rank == _FIRST).sum(dim=1, keepdim=True)
        stop = torch.searchsorted(rank, of_queries(self.levels), right=True)
        places = self.levels if self.places is None else self.places
        if (earliest := self._earliest(places, window)) is not None:
            places = self._rank(places, keep_trailing=not sort)
            places = places if key_order is None else places.gather(1, key_order)
            start = torch.searchsorted(places, of_queries(earliest)).minimum(stop)
        forks = None
        if fork is not None:
            stop = spread(stop - 1, fork.slot) + 1 + (fork.twins & (stop > fork.slot))
            start = spread(start, fork.slot).minimum(stop)
            slots = torch.arange(spread(n_keys, fork.slot), device=stop.device)
            plain, twin = unspread(slots, fork.slot)
            labels = None if labels is None else labels[:, plain]
            if key_order is not None:
                key_order = slots.where(twin, spread(key_order[:, plain], fork.slot))
            forks = stop.new_full((len(stop),), fork.slot)
        if sort and n_queries > DECODE_QUERIES:
            # Rows with like ranges share a tile, and the boosted ones share the last tiles.
            query_order = (stop + boosted * (2 * n_keys + 1)).argsort(stable=True)
            planes = (x.expand_as(query_order) for x in (start, stop, boosted))
            start, stop, boosted = (x.gather(1, query_order) for x in planes)
        tables = (query_order, key_order, labels, forks)
        packed = (None if t is None else t.int().contiguous() for t in tables)
        return Plan(make_rows(start, stop, boosted), *packed)

    def _earliest(self, places: Tensor, window: Window | None) -> Tensor | None:
        """The first place that each token sees, if anything but padding bounds it."""
        if window is None:
            return self.origins
        own = places if self.origins is None else places - self.origins
        earliest = places - (own % window.size if window.chunked else window.size - 1)
        if self.unbounded is not None:
            earliest = earliest.where(~self.unbounded, earliest.minimum(self.levels))
        return earliest if self.origins is None else earliest.maximum(self.origins)

    def _rank(self, order: Tensor, keep_trailing: bool) -> Tensor:
        """The sort key: padding goes first, or last if it trails and may stay where it is."""
        trails = (
            torch.where(self.real.cumsum(dim=1) > 0, _LAST, _FIRST) if keep_trailing else _FIRST
        )
        return torch.where(self.real, order, trails).contiguous()


def make_rows(start: Tensor, stop: Tensor, boosted: Tensor) -> Tensor:
    """Stack planes that broadcast to (B, Lq) into `Plan.rows`."""
    planes = torch.broadcast_tensors(start, stop, boosted)
    return torch.stack([plane.int() for plane in planes], dim=1)
