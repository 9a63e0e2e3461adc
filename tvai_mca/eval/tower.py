"""Sparing a vision tower work, without changing what it computes."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Layers that take (pictures, patches, width), and read each picture on its own.
_LAYERS = {f"{name}EncoderLayer" for name in ("CLIP", "Siglip", "Idefics3", "SmolVLM")}
_PIECE = 2**20  # elements; the MLP's four times as many still fit a CPU's cache
_REMEMBERED = 3  # a batch, its noisy copy, and one to spare


def run_in_pieces(model: Any) -> None:
    """On a CPU, a whole batch's activations only fill the memory and miss the cache."""
    for layer in model.modules():
        if type(layer).__name__ in _LAYERS:
            layer.forward = functools.partial(_in_pieces, layer.forward)


def _in_pieces(
    forward: Callable[..., Tensor], hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Tensor:
    if attention_mask is not None:
        return forward(hidden_states, attention_mask, **kwargs)
    pieces = hidden_states.split(max(1, _PIECE // hidden_states[0].numel()))
    return torch.cat([forward(piece.contiguous(), None, **kwargs) for piece in pieces])


@contextlib.contextmanager
def remembering(model: Any) -> Iterator[None]:
    """Inside the block, a tower that gets the same arguments again gives its earlier output."""
    tower = model.get_encoder("image")
    if tower is model:  # transformers does not know where it is
        yield
        return
    forward = tower.forward
    calls: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=_REMEMBERED)

    def remembered(*args: Any, **kwargs: Any) -> Any:
        given = args, sorted((name, x) for name, x in kwargs.items() if name != "tvai")
        output = next((own for earlier, own in calls if _same(earlier, given)), None)
        if output is None:
            calls.append((given, output := forward(*args, **kwargs)))
        return copy.deepcopy(output)  # models write into it

    tower.forward = remembered
    try:
        yield
    finally:
        del tower.forward


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (isinstance(one, int | float | str) and one == other)
