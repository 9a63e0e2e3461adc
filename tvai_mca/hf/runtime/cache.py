"""A `Sequence` behind the interface of transformers' caches."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from tvai_mca.hf.config import NAME
from tvai_mca.hf.models.anatomy import Anatomy
from tvai_mca.hf.runtime.recurrent import selected
from tvai_mca.hf.runtime.sequence import Sequence

_WITH_KEYS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
}
_WITHOUT_KEYS = {"LinearAttentionLayer", "DummyLayer"}


class Layer(cache_utils.DynamicLayer):
    """One layer's view of a sequence.

    A cache repeats each operation for every layer, so the first layer alone passes it on.
    """

    def __init__(self, sequence: Sequence, index: int) -> None:
        self.sequence, self.index, group = sequence, index, sequence.anatomy.groups[index]
        self.store = None if group is None else sequence.stores[group]
        self.window = None if self.store is None else self.store.window
        self.is_sliding, self.is_compileable = self.window is not None, sequence.static_length > 0
        self.is_croppable = not sequence.anatomy.recurrent
        self.max_cache_len = sequence.static_length or -1

    @property
    def keys(self) -> Tensor | None:
        return self._visible(0)

    @property
    def values(self) -> Tensor | None:
        return self._visible(1)

    @property
    def is_initialized(self) -> bool:
        return any(store.buffers for store in self.sequence.stores)

    @property
    def device(self) -> torch.device | None:
        return None if self.keys is None else self.keys.device

    def get_seq_length(self) -> int:
        return self.sequence.length

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._count() + query_length, self.sequence.length - self._count()

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Another attention has been handed this cache, so become a layer of transformers' own."""
        stock = cache_utils.DynamicLayer()
        if self.window is not None:
            stock = cache_utils.DynamicSlidingWindowLayer(self.window.size)
        if self.sequence.length and self.keys is not None:
            stock.update(self.keys, self.values)
            stock.cumulative_length = self.sequence.length
        self.__class__, self.__dict__ = type(stock), vars(stock)
        return self.update(k, v, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop takes the number of tokens to remove as a negative integer")
        if self.index == 0:
            self.sequence.crop(self.sequence.length + tokens_to_remove)

    def reset(self) -> None:
        self.sequence.reset()

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.index == 0 and self.sequence.length:
            entries = torch.as_tensor(indices)
            self.sequence.select(
                entries.nonzero()[:, 0] if entries.dtype == torch.bool else entries
            )

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        for k, _ in list(self.sequence.stores[0].buffers.values())[:1]:
            self.batch_select_indices(torch.arange(len(k)).repeat_interleave(repeats))

    def _count(self) -> int:
        """How many tokens a stock layer would hold."""
        length = self.sequence.length
        return length if self.window is None else min(length, self.window.size - 1)

    def _visible(self, which: int) -> Tensor | None:
        if self.store is None or self.index not in self.store.buffers:
            return None
        length = self.sequence.length
        if length - self._count() < self.store.since:
            raise ValueError("the cache was cropped to tokens that its sliding window has left")
        stop = self.store.column(length)
        return self.store.buffers[self.index][which][:, :, stop - self._count() : stop]


def sequence_of(cache: Any) -> Sequence | None:
    layers = getattr(cache, "layers", None)
    return layers[0].sequence if layers and isinstance(layers[0], Layer) else None


def adopt(cache: Any, anatomy: Anatomy) -> Sequence:
    """The cache's sequence. A stock dynamic or static cache gets one, with what it holds."""
    if (sequence := sequence_of(cache)) is not None:
        if sequence.anatomy != anatomy:
            raise ValueError("this cache was filled by a model with other layers")
        return sequence
    _check(cache)
    static = cache.is_compileable and isinstance(cache, cache_utils.StaticCache)
    sequence = Sequence(anatomy, _static_length(cache) if static else 0)
    sequence.length = length = int(cache.get_seq_length())
    for index, (group, theirs) in enumerate(zip(anatomy.groups, cache.layers, strict=False)):
        if group is None:
            if length and sequence.states is not None:
                sequence.states[index] = selected(theirs)
        elif anatomy.owners[index] == index and theirs.is_initialized:
            store = sequence.stores[group]
            count = min(length, theirs.keys.shape[2]) if length else 0
            if count < length and store.window is None:
                raise ValueError(f"{NAME} cannot continue a cache that has evicted tokens")
            store.since, store.capacity = length - count, max(count, store.capacity)
            store.allocate(index, theirs.keys)  # even if empty: a compiled prefill cannot do it
            columns = torch.arange(count, device=theirs.keys.device)
            store.write(index, theirs.keys[:, :, :count], theirs.values[:, :, :count], columns)
    cache.layers = [Layer(sequence, index) for index in range(len(anatomy.groups))]
    return sequence


def copy_of(cache: Any, entries: Tensor) -> Any:
    """A cache of these batch entries, which leaves ours as it is."""
    sequence, duplicate = copy.copy(cache.layers[0].sequence), copy.copy(cache)
    sequence.stores = tuple(map(copy.copy, sequence.stores))
    sequence.select(entries)
    duplicate.layers = [Layer(sequence, index) for index in range(len(cache.layers))]
    return duplicate


def new_cache() -> Any:
    return cache_utils.DynamicCache()


def _static_length(cache: Any) -> int:
    return max(getattr(layer, "max_cache_len", 0) for layer in cache.layers)


def _check(cache: Any) -> None:
    known = hasattr(cache, "layers") and type(cache).update is cache_utils.Cache.update
    if not known or isinstance(cache, cache_utils.QuantizedCache):
        raise ValueError(
            f"{NAME} takes a DynamicCache or a StaticCache, not {type(cache).__name__}"
        )
    if cache.offloading:
        raise ValueError(f"{NAME} does not take an offloaded cache")
    kinds = {type(layer).__name__ for layer in cache.layers if not isinstance(layer, Layer)}
    if odd := kinds - _WITH_KEYS - _WITHOUT_KEYS:
        raise ValueError(f"{NAME} does not take cache layers of type {', '.join(odd)}")
