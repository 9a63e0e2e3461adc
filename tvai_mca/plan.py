"""The form in which every backend reads a mask and a boost.

Once keys are sorted by position, with padding at the ends, each query sees one unbroken range of
them. An index into that sorted order is a *slot*. Causal, MCA and padded masks all reduce to a
range of slots per query, as do sliding windows and bidirectional blocks, so the backends know one
mechanism and no mask by name.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Up to this many queries, a call is a decode step: it is bound by reading the keys.
DECODE_QUERIES = 16

# Limits far above real use, which keep every index in 32 bits.
MAX_KEYS = 2**24
MAX_SEGMENTS = 2**16

# The planes of `Plan.rows`.
START, STOP, BOOSTED, FORK = range(4)
PLANES = 4

# A decode step can also return each boosted row's weight on labels 0 to SUMMED_LABELS - 1.
SUMMED_LABELS = 4

_FIRST, _LAST = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max


class Plan(NamedTuple):
    """Contiguous int32 tables, built once per forward pass and read by every layer.

    rows: (B, PLANES, Lq). A row sees slots START <= slot < STOP, and takes the boost if BOOSTED.
        In a call with a tail, it reads the slots from FORK on out of the tail: that is how the
        boosted branch of contrastive decoding shares the prompt and keeps its own history.
    query_order: (B, Lq), the query of each row. None if rows are in query order.
    key_order: (B, T >= Lk), the key in each slot. None if slots are in key order.
    labels: (B, T), each slot's segment, counted from 1; 0 if it has none.
    """

    rows: Tensor
    query_order: Tensor | None = None
    key_order: Tensor | None = None
    labels: Tensor | None = None

    def to(self, device: torch.device) -> "Plan":
        """Return the plan on `device`."""
        return Plan._make(None if table is None else table.to(device) for table in self)


class Call(NamedTuple):
    """One layer's checked arguments, as a backend receives them.

    gains, biases: the *tables* of g and b in s' = s + g·|s| + b. Each is contiguous float32, of
        shape (S,), (B or 1, S) or (B or 1, H, S), and is given only if the plan has labels.
    tail_k, tail_v: (B, Hkv, any length, D), already rotated; only for decode steps. Rows that read
        the tail share one FORK per batch entry, and the other rows have FORK = STOP.
    softcap: c in s = c·tanh(s / c), which comes before the boost.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    plan: Plan
    scale: float
    gains: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    tail_k: Tensor | None = None
    tail_v: Tensor | None = None
    softcap: float | None = None
    biases: Tensor | None = None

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
    ) -> Plan:
        """Plan the attention of Lq tokens, without reading any value on the host.

        `boosted` is (B, Lq). `sort` may be False where `is_sorted` holds, which spares the backends
        a gather. `queries` holds each query's token, (B, Lq); by default they are the last Lq.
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
        if sort and n_queries > DECODE_QUERIES:
            # Rows with like ranges share a tile, and the boosted ones share the last tiles.
            query_order = (stop + boosted * (n_keys + 1)).argsort(stable=True)
            planes = (x.expand_as(query_order) for x in (start, stop, boosted))
            start, stop, boosted = (x.gather(1, query_order) for x in planes)
        tables = (query_order, key_order, labels)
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


def make_rows(start: Tensor, stop: Tensor, boosted: Tensor, fork: Tensor | None = None) -> Tensor:
    """Stack planes that broadcast to (B, Lq) into `Plan.rows`."""
    planes = torch.broadcast_tensors(start, stop, boosted, stop if fork is None else fork)
    return torch.stack([plane.int() for plane in planes], dim=1)
