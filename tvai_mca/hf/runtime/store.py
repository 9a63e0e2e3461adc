"""The keys and values of one group of layers, in buffers that grow in place.

    columns:  0                                          capacity
              | older | since ... length | room to grow  | fork ... length | room |
              '------------- both branches -------------' '--- the second's tail --'

Without a window, `older` is empty and `since` is 0, so a token's column is its index. With one,
tokens that no query will see again are dropped. Sizes live on the host, and change only outside
compiled code.
"""

import torch
from torch import Tensor

from tvai_mca.plan import Window

Pair = tuple[Tensor, Tensor]

# A compiled step is specialised on the tail's size, so like requests should share one.
_TAIL_UNIT = 64


class Store:
    """`static_length` is that of a static cache, whose buffers keep their size and address.

    buffers: by layer, its keys and values, each (B, Hkv, capacity + tail, D).
    older: tokens before `since` that are kept for a later turn.
    fork: while there is a second branch, the first token that its tail holds.
    """

    def __init__(self, window: Window | None, static_length: int) -> None:
        self.window, self.static = window, static_length > 0
        self.buffers: dict[int, Pair] = {}
        self.older, self.since = range(0), 0
        self.fork: int | None = None
        if window is not None:
            static_length = min(static_length, 2 * (window.size + self.slack(0)))
        self._least, self.capacity, self.tail = static_length, static_length, 0

    def column(self, token: int) -> int:
        """Where a token from `since` on is kept."""
        return token - self.since + len(self.older)

    def held(self, length: int) -> Tensor:
        """The token in each column, in a sequence of this length."""
        older = torch.arange(self.older.start, self.older.stop, device="cpu")
        return torch.cat([older, torch.arange(self.since, length, device="cpu")])

    def slack(self, length: int) -> int:
        """The columns to reserve ahead: few enough to waste little, and growth stays geometric."""
        return max(256, length // 8) if self.window is None else max(16, self.window.size // 4)

    def room(self, length: int) -> int:
        """How many more tokens fit."""
        room = self.capacity - self.column(length)
        return room if self.fork is None else min(room, self.tail - (length - self.fork))

    def share(self, length: int, ahead: int) -> int:
        """How many of the tokens `ahead` to reserve now. A static buffer must not move later."""
        return ahead if self.static and self.window is None else min(ahead, self.slack(length))

    def reserve(self, length: int, ahead: int, tail: int) -> None:
        """Keep `length` tokens, and make room for `ahead` more and for a tail of this size."""
        tail = -(-tail // _TAIL_UNIT) * _TAIL_UNIT
        if self.column(length) + ahead > self.capacity or tail > self.tail:
            capacity = max(self.capacity, self.column(length) + ahead)
            self._rearrange([range(self.column(length))], 0, capacity, max(tail, self.tail))

    def drop(self, older: range, since: int, length: int) -> None:
        """Keep only `older` and the tokens from `since` on, and give back the memory."""
        start = older.start - self.older.start if self.older else self.column(older.start)
        kept = [range(start, start + len(older)), range(self.column(since), self.column(length))]
        skipped = 0 if self.fork is None else max(0, since - self.fork)
        capacity = max(self._least, sum(map(len, kept)) + self.slack(length))
        self._rearrange(kept, skipped, capacity, self.tail)
        self.older, self.since = older, since
        self.fork = None if self.fork is None else self.fork + skipped

    def rewind(self, length: int) -> None:
        """Go back to where the older tokens end, if the newer ones are all past `length`."""
        if length < self.since and length <= self.older.stop:
            self.older, self.since = range(0), min(length, self.older.start)

    def begin_tail(self, length: int, twins: int) -> None:
        """Move the second branch's twins, which a prefill left after the tokens, to the tail."""
        self.fork, start = length - twins, self.column(length)
        for x in self._tensors():
            x.narrow(2, self.capacity, twins).copy_(x.narrow(2, start, twins))

    def write(self, layer: int, k: Tensor, v: Tensor, columns: Tensor) -> Pair:
        """Put k and v, (B, Hkv, n, D), in these n columns. Return the whole buffers."""
        if layer not in self.buffers:
            if k.shape[2] == self.capacity and not self.tail and not self.static:
                self.buffers[layer] = k, v
                return k, v
            (self._allocate_outside_graph if self.static else self.allocate)(layer, k)
        keys, values = self.buffers[layer]
        tracked = torch.is_grad_enabled() or keys.requires_grad or values.requires_grad
        if not tracked and keys.dtype == k.dtype:  # which changes with autocast
            return keys.index_copy_(2, columns, k), values.index_copy_(2, columns, v)
        pair = keys.to(k).index_copy(2, columns, k), values.to(v).index_copy(2, columns, v)
        self.buffers[layer] = pair
        return pair

    def allocate(self, layer: int, like: Tensor) -> None:
        size = self.capacity + self.tail
        self.buffers[layer] = self._empty(like, size), self._empty(like, size)

    # A CUDA graph's next replay overwrites whatever was allocated inside it.
    _allocate_outside_graph = torch.compiler.disable(allocate)

    def select(self, entries: Tensor) -> None:
        self.buffers = {
            layer: (k[entries.to(k.device)], v[entries.to(k.device)])
            for layer, (k, v) in self.buffers.items()
        }

    def reorder(self, entries: Tensor, start: int, length: int) -> None:
        """`select` in place, for entries that differ only in the tokens from `start` on."""
        start = max(start, self.since)
        columns = [self.column(start)]
        if self.fork is not None:
            columns.append(self.capacity + start - self.fork)
        for x in self._tensors():
            for part in (x.narrow(2, column, length - start) for column in columns):
                part.copy_(part[entries.to(x.device)])

    def thaw(self) -> None:
        """Buffers made in inference mode cannot be written outside it."""
        for layer, (k, v) in self.buffers.items():
            if k.is_inference():
                self.buffers[layer] = k.clone(), v.clone()

    def clear(self) -> None:
        self.older, self.since, self.fork = range(0), 0, None
        if not self.static:
            self.buffers, self.capacity, self.tail = {}, 0, 0

    def _tensors(self) -> list[Tensor]:
        return [x for pair in self.buffers.values() for x in pair]

    def _empty(self, like: Tensor, size: int) -> Tensor:
        buffer = like.new_empty(*like.shape[:2], size, like.shape[3])
        if self.static and not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(buffer)
        return buffer

    def _rearrange(self, kept: list[range], skipped: int, capacity: int, tail: int) -> None:
        """Put the `kept` columns first, and the tail but for its `skipped` start at `capacity`."""
        moves, front = [], 0
        for columns in kept:
            moves.append((columns.start, front, len(columns)))
            front += len(columns)
        if self.fork is not None:
            moves.append((self.capacity + skipped, capacity, self.tail - skipped))
        in_place = self.static and (capacity, tail) == (self.capacity, self.tail)

        def moved(old: Tensor) -> Tensor:
            new, old = (old, old.clone()) if in_place else (self._empty(old, capacity + tail), old)
            for source, target, count in moves:
                new[:, :, target : target + count] = old[:, :, source : source + count]
            return new

        for layer, (k, v) in self.buffers.items():
            self.buffers[layer] = moved(k), moved(v)
        self.capacity, self.tail = capacity, tail
