"""The two kinds of pass through the decoder, and the attention function that its layers call."""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.config import NAME
from tvai_mca.hf.models.anatomy import Anatomy
from tvai_mca.hf.runtime.observer import Observer
from tvai_mca.hf.runtime.recurrent import StandIn
from tvai_mca.hf.runtime.sequence import Sequence
from tvai_mca.method.boosts import Boost
from tvai_mca.plan import Call, Fresh, Plan

T = TypeVar("T")


class Placed(Generic[T]):
    """Nested tuples of tensors, copied on first use to each further device that a model spans.

    It also hides them from wrappers such as FSDP, which cast the tensors that they find.
    """

    def __init__(self, value: T, device: torch.device) -> None:
        self.value, self.device = value, device
        self._copies: dict[torch.device, T] = {}

    def on(self, device: torch.device) -> T:
        if device == self.device:
            return self.value
        if device not in self._copies:
            self._copies[device] = to_device(self.value, device)
        return self._copies[device]


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        moved = (to_device(own, device) for own in value)
        return tuple(moved) if type(value) is tuple else type(value)(*moved)
    return value.to(device) if isinstance(value, Tensor) else value


class Route(NamedTuple):
    """What one group of layers does in a pass.

    columns: (rows,), where its store keeps each row's key.
    """

    plan: Plan
    columns: Tensor


@dataclasses.dataclass(frozen=True)
class Pass:
    """Travels to every layer as the keyword `tvai`, in place of a mask and a cache.

    sequence: None if the call keeps no cache.
    routes: by group. boosts: by layer.
    head_share: which share of a table's heads this process has, and of how many.
    stand_in: the cache that the decoder gets, if it needs one.
    """

    anatomy: Anatomy
    sequence: Sequence | None
    routes: Placed[tuple[Route, ...]]
    boosts: Placed[tuple[Boost, ...]]
    head_share: tuple[int, int]
    backend: str | None
    observer: Observer | None
    stand_in: StandIn | None

    def keys(
        self, layer: int, group: int, new: Fresh, device: torch.device
    ) -> tuple[Tensor, Tensor, Fresh | None]:
        """The keys and values to attend to, and those of the rows if they are not yet in them."""
        assert self.sequence is not None
        store, owner = self.sequence.stores[group], self.anatomy.owners[layer]
        if owner != layer:
            k, v = store.buffers[owner]
            return k.to(device), v.to(device), None
        if (buffers := store.writable(layer, new.k)) is not None:
            return *buffers, new
        return *store.write(layer, *new), None

    def attend(self, layer: int, group: int, call: Call, backend: str) -> Tensor:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Prefill(Pass):
    """Any pass but a step that was planned ahead. Its rows are tokens, and then any twins.

    cached: by group, the columns that come before the rows' own.
    """

    cached: tuple[int, ...]

    def keys(
        self, layer: int, group: int, new: Fresh, device: torch.device
    ) -> tuple[Tensor, Tensor, Fresh | None]:
        if self.sequence is None:
            return new.k, new.v, None
        k, v, fresh = Pass.keys(self, layer, group, new, device)
        stop = self.cached[group] + len(new.columns)
        return k[:, :, :stop], v[:, :, :stop], fresh

    def attend(self, layer: int, group: int, call: Call, backend: str) -> Tensor:
        if self.observer is not None:
            call = call.written()
            self.observer.prefill(layer, group, call, backend)
        return ops.attend(call, backend)


@dataclasses.dataclass(frozen=True)
class Decode(Pass):
    """A step that was planned ahead, on the store's whole buffers. It has a row for each branch."""

    def attend(self, layer: int, group: int, call: Call, backend: str) -> Tensor:
        if self.observer is not None:
            return self.observer.decode(layer, call, backend)
        return ops.attend(call, backend)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    tvai: Pass | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The function that transformers knows as "tvai_triton".

    query is (B, H, rows, D), and key and value are (B, Hkv, rows, D): it gets no cached token.
    """
    if not isinstance(tvai, Pass):
        raise RuntimeError(
            f"{type(module).__name__} runs {NAME}, but its model is not set up for that or does "
            "not pass keywords on to it. Change the attention by set_attn_implementation, not in "
            "the config, and call the whole model."
        )
    if dropout:
        raise ValueError(f"{NAME} has no attention dropout; set config.attention_dropout to 0")
    layer = module.layer_idx
    group = tvai.anatomy.groups[layer]
    if s_aux is not None or attention_mask is not None or key.shape != value.shape or group is None:
        raise ValueError(f"{NAME} cannot compute the attention of {type(module).__name__}")
    window = tvai.anatomy.windows[group]
    if not tvai.anatomy.stock and sliding_window != (window and window.size):
        raise ValueError(f"{NAME} takes the sliding window from the config, not {sliding_window}")

    q, k, v = ops.autocast(query, key, value)
    (batch, heads, rows, dim), device = q.shape, q.device
    (plan, columns), (gains, biases) = tvai.routes.on(device)[group], tvai.boosts.on(device)[layer]
    if gains is not None and gains.ndim == 3 and gains.shape[1] != heads:
        gains, biases = (_own_heads(table, heads, *tvai.head_share) for table in (gains, biases))
    scale = dim**-0.5 if scaling is None else scaling
    backend = ops.choose_backend(tvai.backend, device, dim)
    k, v, fresh = tvai.keys(layer, group, Fresh(k, v, columns), device)
    out = None  # as q is laid out, unless the model would then have to copy it
    if rows > 1 and q.stride(1) > q.stride(2):
        out = q.new_empty(batch, rows, heads, dim).transpose(1, 2)
    call = Call(q, k, v, plan, scale, gains, softcap=softcap, biases=biases, fresh=fresh, out=out)
    return tvai.attend(layer, group, call, backend).transpose(1, 2), None


def _own_heads(table: Tensor | None, heads: int, share: int, shares: int) -> Tensor | None:
    if table is not None and table.shape[1] != heads * shares:
        raise ValueError(f"a layer has {heads * shares} heads, and the tables {table.shape[1]}")
    return None if table is None else table.narrow(1, share * heads, heads)
