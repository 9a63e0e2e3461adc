"""The keys and values of one group of layers, in buffers that grow in place.

    columns:  | older | since ... fork | fork, fork', ... last, last' | room to grow |
              '---- both branches ----' '--- the branches in turn ---'

Without a window, `older` is empty and `since` is 0, so a column is a token's index. With one,
tokens that no query will see again are dropped. Sizes live on the host, and change only outside
compiled code.
"""

import torch
from torch import Tensor

from tvai_mca.plan import Index, Window, spread

Pair = tuple[Tensor, Tensor]

# A compiled step is specialised on the buffers' size, so like requests should share one.
_TWINS_UNIT = 64


class Store:
    """`static_length` is that of a static cache, whose buffers keep their size and address.

    buffers: by layer, its keys and values, each (B, Hkv, size, D).
    capacity, twin_capacity: the tokens and the twins that fit.
    older: tokens before `since` that are kept for a later turn.
    fork: while there is a second branch, the first token that has a twin.
    """

    def __init__(self, window: Window | None, static_length: int) -> None:
        self.window, self.static = window, static_length > 0
        self.buffers: dict[int, Pair] = {}
        self.older, self.since = range(0), 0
        self.fork: int | None = None
        if window is not None:
            static_length = min(static_length, 2 * (window.size + self.slack(0)))
        self._least, self.capacity, self.twin_capacity = static_length, static_length, 0

    @property
    def size(self) -> int:
        return self.capacity + self.twin_capacity

    def index(self, token: Index) -> Index:
        """How many of the tokens held come before this one, which is from `since` on."""
        return token - self.since + len(self.older)

    def column(self, token: Index) -> Index:
        """Where that token is kept."""
        index = self.index(token)
        return index if self.fork is None else spread(index, self.index(self.fork))

    def held(self, length: int) -> Tensor:
        """The tokens that are kept, of a sequence of this length."""
        older = torch.arange(self.older.start, self.older.stop, device="cpu")
        return torch.cat([older, torch.arange(self.since, length, device="cpu")])

    def slack(self, length: int) -> int:
        """The columns to reserve ahead: few enough to waste little, and growth stays geometric."""
        return max(256, length // 8) if self.window is None else max(16, self.window.size // 4)

    def room(self, length: int) -> int:
        """How many more tokens fit."""
        room = self.capacity - self.index(length)
        return room if self.fork is None else min(room, self.twin_capacity - (length - self.fork))

    def share(self, length: int, ahead: int) -> int:
        """How many of the tokens `ahead` to reserve now. A static buffer must not move later."""
        return ahead if self.static and self.window is None else min(ahead, self.slack(length))

    def reserve(self, length: int, ahead: int, twins: int) -> None:
        """Keep `length` tokens, and make room for `ahead` more and for this many twins in all."""
        capacity = max(self.capacity, self.index(length) + ahead)
        twins = max(self.twin_capacity, -(-twins // _TWINS_UNIT) * _TWINS_UNIT)
        if capacity + twins > self.size:
            self._rearrange([range(self.column(length))], capacity, twins)

    def drop(self, older: range, since: int, length: int) -> None:
        """Keep only `older` and the tokens from `since` on, and give back the memory."""
        start = older.start - self.older.start if self.older else self.column(older.start)
        kept = [range(start, start + len(older)), range(self.column(since), self.column(length))]
        capacity = max(self._least, len(older) + length - since + self.slack(length))
        self._rearrange(kept, capacity, self.twin_capacity)
        self.older, self.since = older, since
        self.fork = None if self.fork is None else max(self.fork, since)

    def rewind(self, length: int) -> None:
        """Go back to where the older tokens end, if the newer ones are all past `length`."""
        if length < self.since and length <= self.older.stop:
            self.older, self.since = range(0), min(length, self.older.start)

    def drop_twins(self, length: int) -> None:
        if self.fork is not None and length > self.fork + 1:
            start, stop = self.column(self.fork), self.column(length)
            for x in self._tensors():
                x[:, :, start : self.index(length)] = x[:, :, start:stop:2].clone()
        self.fork = None

    def writable(self, layer: int, k: Tensor) -> Pair | None:
        """The layer's buffers, if keys like `k` can be put there in place."""
        if (pair := self.buffers.get(layer)) is None or torch.is_grad_enabled():
            return None
        keys, values = pair
        changed = keys.dtype != k.dtype  # as it is by autocast
        return None if changed or keys.requires_grad or values.requires_grad else pair

    def write(self, layer: int, k: Tensor, v: Tensor, columns: Tensor) -> Pair:
        """Put k and v, (B, Hkv, n, D), in these n columns. Return the whole buffers."""
        if layer not in self.buffers:
            if k.shape[2] == self.capacity and not self.twin_capacity and not self.static:
                self.buffers[layer] = k, v
                return k, v
            (self._allocate_outside_graph if self.static else self.allocate)(layer, k)
        keys, values = self.buffers[layer]
        if self.writable(layer, k):
            return keys.index_copy_(2, columns, k), values.index_copy_(2, columns, v)
        pair = keys.to(k).index_copy(2, columns, k), values.to(v).index_copy(2, columns, v)
        self.buffers[layer] = pair
        return pair

    def allocate(self, layer: int, like: Tensor) -> None:
        self.buffers[layer] = self._empty(like, self.size), self._empty(like, self.size)

    # A CUDA graph's next replay overwrites whatever was allocated inside it.
    _allocate_outside_graph = torch.compiler.disable(allocate)

    def select(self, entries: Tensor) -> None:
        self.buffers = {
            layer: (k[entries.to(k.device)], v[entries.to(k.device)])
            for layer, (k, v) in self.buffers.items()
        }

    def reorder(self, entries: Tensor, start: int, length: int) -> None:
        """`select` in place, for entries that differ only in the tokens from `start` on."""
        columns = slice(self.column(max(start, self.since)), self.column(length))
        for x in self._tensors():
            x[:, :, columns] = x[entries.to(x.device), :, columns]

    def expect(self, batch: int) -> None:
        """Give up empty buffers that were made for another number of entries."""
        self.buffers = {
            layer: pair for layer, pair in self.buffers.items() if len(pair[0]) == batch
        }

    def thaw(self) -> None:
        """Buffers made in inference mode cannot be written outside it."""
        for layer, (k, v) in self.buffers.items():
            if k.is_inference():
                self.buffers[layer] = k.clone(), v.clone()

    def clear(self) -> None:
        self.older, self.since, self.fork = range(0), 0, None
        if not self.static:
            self.buffers, self.capacity, self.twin_capacity = {}, 0, 0

    def _tensors(self) -> list[Tensor]:
        return [x for pair in self.buffers.values() for x in pair]

    def _empty(self, like: Tensor, size: int) -> Tensor:
        buffer = like.new_empty(*like.shape[:2], size, like.shape[3])
        if self.static and not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(buffer)
        return buffer

    def _rearrange(self, kept: list[range], capacity: int, twin_capacity: int) -> None:
        """Put the `kept` columns first, in buffers with this much room."""
        size = capacity + twin_capacity
        in_place = self.static and size == self.size

        def moved(old: Tensor) -> Tensor:
            new, old = (old, old.clone()) if in_place else (self._empty(old, size), old)
            front = 0
            for columns in kept:
                new[:, :, front : front + len(columns)] = old[:, :, columns.start : columns.stop]
                front += len(columns)
            return new

        for layer, (k, v) in self.buffers.items():
            self.buffers[layer] = moved(k), moved(v)
        self.capacity, self.twin_capacity = capacity, twin_capacity
