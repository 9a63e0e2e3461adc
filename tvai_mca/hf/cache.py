"""Cache layers that grow without concatenation, and hold the boosted branch's tail."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from tvai_mca.hf.history import History

_STOCK_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


class Layer(cache_utils.DynamicLayer):
    """One layer's keys and values, each (B, Hkv, capacity + tail, D).

    The first `length` tokens are an ordinary cache. While `generate` contrasts, the boosted
    branch's tokens start at `capacity`, so one copy stores both branches. Lengths live on the host
    and change outside any compiled graph. Sliding-window layers keep every token.
    """

    def __init__(self, static_length: int = 0) -> None:
        self.k: Tensor | None = None
        self.v: Tensor | None = None
        self.length, self.capacity, self.tail = 0, static_length, 0
        self.is_compileable = static_length > 0
        self.max_cache_len = static_length or -1
        self.history: History | None = None  # in the first layer
        # Set by `generate`, whose beams differ only in generated tokens: where those begin, here
        # and in the tail.
        self.generated_from: tuple[int, ...] = ()

    def reserve(self, capacity: int, tail: int = 0) -> None:
        """Make room, keeping what is stored."""
        if capacity <= self.capacity and tail <= self.tail:
            return
        tail_start = self.capacity
        self.capacity, self.tail = max(capacity, self.capacity), max(tail, self.tail)
        if self.k is not None and self.v is not None:
            self._allocate(self.k, self.v, tail_start)

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Store tokens at `slots`, and return the whole buffers."""
        if self.k is None or self.v is None or self.k.dtype != k.dtype:  # it changes with autocast
            fills_it = k.shape[2] == self.capacity and not self.tail
            if self.k is None and fills_it and not self.is_compileable:
                self.k, self.v = k, v
                return k, v
            allocate = self._allocate_outside_graph if self.is_compileable else self._allocate
            self.k, self.v = allocate(k, v, self.capacity)
        if torch.is_grad_enabled() or self.k.requires_grad or self.v.requires_grad:
            self.k, self.v = self.k.index_copy(2, slots, k), self.v.index_copy(2, slots, v)
            return self.k, self.v
        return self.k.index_copy_(2, slots, k), self.v.index_copy_(2, slots, v)

    def thaw(self) -> None:
        """Buffers made in inference mode cannot be written outside it."""
        if self.k is not None and self.v is not None and self.k.is_inference():
            self.k, self.v = self.k.clone(), self.v.clone()

    def _allocate(self, k: Tensor, v: Tensor, tail_start: int) -> tuple[Tensor, Tensor]:
        """Move to buffers like `k` and `v`. In the old ones, the tail begins at `tail_start`."""
        shape = *k.shape[:2], self.capacity + self.tail, k.shape[3]
        buffers = k.new_empty(shape), v.new_empty(shape)
        for new, old in zip(buffers, (self.k, self.v), strict=True):
            if old is not None:
                tail = old[:, :, tail_start:]
                new[:, :, : self.length] = old[:, :, : self.length]
                new[:, :, self.capacity : self.capacity + tail.shape[2]] = tail
            if self.is_compileable and not torch.compiler.is_compiling():
                torch._dynamo.mark_static_address(new)
        self.k, self.v = buffers
        return buffers

    # A CUDA graph's next replay overwrites whatever was allocated inside it.
    _allocate_outside_graph = torch.compiler.disable(_allocate)

    # The rest is transformers' interface.

    @property
    def keys(self) -> Tensor | None:
        return None if self.k is None else self.k[:, :, : self.length]

    @property
    def values(self) -> Tensor | None:
        return None if self.v is None else self.v[:, :, : self.length]

    @property
    def is_initialized(self) -> bool:
        return self.k is not None

    @property
    def device(self) -> torch.device | None:
        return None if self.k is None else self.k.device

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._allocate(key_states, value_states, self.capacity)

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Append, for another attention implementation that is handed this cache."""
        start, stop = self.length, self.length + k.shape[2]
        make_room([self], stop)
        self.write(k, v, torch.arange(start, stop, device=k.device))
        self.length, self.history = stop, None
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.max_cache_len

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop takes the number of tokens to remove as a negative integer")
        self.length = max(0, self.length + tokens_to_remove)

    def reset(self) -> None:
        self.length, self.history = 0, None
        if not self.is_compileable:
            self.k = self.v = None
            self.capacity = self.tail = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self.generated_from or self.k is None or self.v is None:
            return self.batch_select_indices(beam_idx)
        count, rows = self.length - self.generated_from[0], beam_idx.to(self.k.device)
        for start in (
            self.generated_from[0],
            *(self.capacity + n for n in self.generated_from[1:]),
        ):
            for buffer in (self.k, self.v):
                generated = buffer[:, :, start : start + count]
                generated.copy_(generated[rows])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.k is not None:
            self.batch_select_indices(torch.arange(len(self.k)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.k is not None and self.v is not None:
            rows = torch.as_tensor(indices, device=self.k.device)
            self.k, self.v = self.k[rows], self.v[rows]
            self.history = None if self.history is None else self.history.select(rows)


def adopt(cache: Any, depth: int) -> list[Layer]:
    """Replace the layers of a stock dynamic or static cache with ours, and return them."""
    stock = getattr(cache, "layers", None)
    if stock and len(stock) == depth and all(isinstance(layer, Layer) for layer in stock):
        if not torch.is_inference_mode_enabled():
            for layer in stock:
                layer.thaw()
        return stock
    known = type(cache).update is cache_utils.Cache.update if stock is not None else False
    if not known or isinstance(cache, cache_utils.QuantizedCache):
        raise ValueError(
            f"tvai_triton takes a DynamicCache or a StaticCache, not {type(cache).__name__}"
        )
    if cache.offloading:
        raise ValueError("tvai_triton does not take an offloaded cache")
    if odd := {type(layer).__name__ for layer in cache.layers if type(layer) not in _STOCK_LAYERS}:
        raise ValueError(f"tvai_triton does not take cache layers of type {', '.join(odd)}")
    static_length = cache.get_max_length() if cache.is_compileable else 0
    layers = [Layer(static_length) for _ in range(depth)]
    for ours, theirs in zip(layers, cache.layers, strict=False):
        if static_length and theirs.is_initialized:  # made ahead, for a compiled prefill
            ours.lazy_initialization(theirs.keys, theirs.values)
        if length := int(theirs.get_seq_length()):
            if theirs.keys.shape[2] < length:
                raise ValueError("tvai_triton cannot continue a cache that has evicted tokens")
            ours.update(theirs.keys[:, :, :length], theirs.values[:, :, :length])
    cache.layers = layers
    return layers


def slack(length: int) -> int:
    """The tokens to reserve ahead: few enough to waste little, and growth stays geometric."""
    return max(256, length // 8)


def make_room(layers: list[Layer], length: int) -> None:
    for layer in layers:
        if length > layer.capacity:
            layer.reserve(length + (slack(length) if layer.length else 0))


def commit(layers: list[Layer], length: int) -> None:
    """Count the tokens before `length` as stored."""
    for layer in layers:
        layer.length = length


def new_cache() -> Any:
    return cache_utils.DynamicCache()
