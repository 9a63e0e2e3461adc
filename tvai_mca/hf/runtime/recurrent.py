"""Hybrid decoders, in which some layers mix tokens through a state in place of attention.

A state cannot be shared or cropped as keys can. So a pass stops it where the boost begins: to keep
a copy for a later turn, or to give the second branch its own.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

# transformers' state object of each recurrent layer, by layer.
States = dict[int, Any]


class StandIn(cache_utils.Cache):
    """The cache that the decoder gets, if its layers need one. It holds no keys.

    states: changed in place by the pass.
    offsets: what to add to each row's index to get its token's, for layers that ask the length.
    split: the first row that feels the boost.
    saved: if given, it gets the states as they are at `split`.
    branches: 2 if the rows from `split` on are one of each branch.
    forks: whether the second branch begins in this pass. Entry b then becomes 2b and 2b + 1.
    """

    def __init__(
        self,
        states: States,
        offsets: Tensor | None = None,
        split: int = 0,
        saved: States | None = None,
        branches: int = 1,
        forks: bool = False,
    ) -> None:
        super().__init__(layers=[states.get(i) for i in range(max(states, default=-1) + 1)])
        self.states, self.offsets, self.split, self.saved = states, offsets, split, saved
        self.branches, self.forks = branches, forks

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return k, v

    def get_seq_length(self, layer_idx: int = 0) -> Tensor | None:
        return self.offsets

    def update_recurrent_state(
        self, state: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.is_grad_enabled():  # autograd has kept the state that this would overwrite
            self.layers[layer_idx] = self.states[layer_idx] = selected(self.states[layer_idx])
        return super().update_recurrent_state(state, layer_idx, *args, **kwargs)


def mix(stock: Callable[..., Any], mixer: Any, /, **kwargs: Any) -> Tensor:
    """Wraps a recurrent layer's mixer, which maps (B, rows, width) to the same."""
    kwargs.pop("tvai", None)
    cache = next((x for x in kwargs.values() if isinstance(x, StandIn)), None)
    if cache is None or (cache.saved is None and cache.branches == 1):
        return stock(mixer, **kwargs)
    hidden, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)

    def run(rows: slice) -> Tensor:
        own_mask = None if mask is None else mask[:, rows]
        return stock(mixer, hidden_states=hidden[:, rows], attention_mask=own_mask, **kwargs)

    outputs = [run(slice(cache.split))] if cache.split else []
    state = cache.states[mixer.layer_idx]
    if cache.saved is not None:
        cache.saved[mixer.layer_idx] = selected(state)
        return torch.cat([*outputs, run(slice(cache.split, None))], dim=1)
    if cache.forks:
        state.reorder_cache(torch.arange(len(hidden)).repeat_interleave(2))
    both = hidden[:, cache.split :].reshape(2 * len(hidden), 1, -1)
    outputs.append(stock(mixer, hidden_states=both, **kwargs).view(len(hidden), 2, -1))
    return torch.cat(outputs, dim=1) if cache.split else outputs[0]


def new_state() -> Any:
    return cache_utils.LinearAttentionLayer()


def selected(state: Any, entries: Tensor | slice = slice(None)) -> Any:
    """A copy of a layer's state, for these batch entries."""

    def copied(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: copied(own) for key, own in x.items()}
        if not isinstance(x, Tensor):
            return x
        x = (
            x[entries.to(x.device) if isinstance(entries, Tensor) else entries] if x.ndim else x
        ).clone()
        if not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(x)  # as transformers marks its own, for CUDA graphs
        return x

    duplicate = copy.copy(state)
    vars(duplicate).update(copied(vars(state)))
    return duplicate


def select(states: States, entries: Tensor | slice = slice(None)) -> States:
    return {layer: selected(state, entries) for layer, state in states.items()}
