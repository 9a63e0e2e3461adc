"""One forward pass of the decoder: what its layers need, and the attention function they call."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.contrast import Contrast
from tvai_mca.hf.history import History
from tvai_mca.hf.observer import Observer
from tvai_mca.hf.settings import NAME, Settings
from tvai_mca.plan import Call, Plan

if TYPE_CHECKING:  # it imports transformers, which `import tvai_mca` does not
    from tvai_mca.hf.cache import Layer

# For layers without a sliding window, and for those with one (None: the same).
Plans = tuple[Plan, Plan | None]


class Step:
    """Travels to every layer as the keyword `tvai`, so that no state rests on modules.

    The decoder's rows are `redone` cached tokens, the new tokens, and then, in contrast, the
    boosted branch's twins of the tokens at `twins`. In a decode step (`length` is None) the one
    twin is the new token's, and both rows are in `plans`.

    It is no dataclass or tuple, because wrappers such as FSDP cast the tensors inside those.
    """

    cache: Any = None
    layers: "list[Layer] | None" = None
    slots: Tensor | None = None  # where the cache keeps each row
    length: int | None = None  # of the sequence, new tokens included
    redone = 0
    contrast: Contrast | None = None
    twins: Tensor | None = None  # (B, m), indices in the sequence
    twin_plans: Plans | None = None
    last_rows: Tensor | None = None  # (B, 1 or 2): the rows whose logits `generate` wants
    history: History | None = None  # the cache's, once the pass is through
    return_dict = True
    sliding: tuple[bool, ...] | None = None  # whether each layer has the window; None: ask it
    observer: Observer | None = None

    def __init__(
        self,
        plans: Plans,
        gains: tuple[Tensor | None, ...],
        window: int | None,
        backend: str | None,
    ) -> None:
        self.plans, self.gains, self.window, self.backend = plans, gains, window, backend
        self._moved: dict[torch.device, Step] = {}

    def on(self, device: torch.device) -> "Step":
        """This step with its tables on `device`, for a model that spans several."""
        if self.plans[0].rows.device == device:
            return self
        if device not in self._moved:
            self._moved[device] = moved = copy.copy(self)
            for name in ("plans", "gains", "slots", "twins", "twin_plans"):
                setattr(moved, name, to_device(getattr(self, name), device))
        return self._moved[device]


def to_device(tables: Any, device: torch.device) -> Any:
    """Move None, a tensor or a plan, or a tuple of these."""
    if type(tables) is tuple:
        return tuple(to_device(table, device) for table in tables)
    return None if tables is None else tables.to(device)


def layer_gains(settings: Settings, depth: int, device: torch.device) -> tuple[Tensor | None, ...]:
    """Each layer's gains by label. Layers share tensors, so that a graph has few inputs."""
    pairs = [settings.gains(layer) for layer in range(depth)]
    tensors = {
        pair: torch.tensor([*pair, 0.0], dtype=torch.float32, device=device)
        for pair in set(pairs)
        if any(pair)
    }
    return tuple(tensors.get(pair) for pair in pairs)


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
    tvai: Step | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The function that transformers knows as "tvai_triton". It gets new tokens only."""
    if not isinstance(tvai, Step):
        raise RuntimeError(
            f"{type(module).__name__} runs {NAME}, but its model is not set up for that or does "
            "not pass keywords on to it. Change the attention by set_attn_implementation, not in "
            "the config, and call the whole model."
        )
    if dropout:
        raise ValueError(f"{NAME} has no attention dropout; set config.attention_dropout to 0")
    if s_aux is not None or attention_mask is not None or key.shape != value.shape:
        raise ValueError(f"{NAME} cannot compute the attention of {type(module).__name__}")
    if tvai.sliding is not None:
        sliding_window = tvai.window if tvai.sliding[module.layer_idx] else None
    elif sliding_window is not None and sliding_window != tvai.window:
        raise ValueError(f"{NAME} takes the sliding window from the config, not {sliding_window}")

    q, k, v = ops.autocast(query, key, value)
    step, index = tvai.on(q.device), module.layer_idx
    backend = ops.choose_backend(step.backend, q.device)
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    plan, gains = pick_plan(step.plans, sliding_window), step.gains[index]
    layer = None if step.layers is None else step.layers[index]
    all_k, all_v = (k, v) if layer is None or step.slots is None else layer.write(k, v, step.slots)

    if step.length is None:
        tail_k = tail_v = None
        if step.contrast is not None and layer is not None:
            tail_k, tail_v = all_k[:, :, layer.capacity :], all_v[:, :, layer.capacity :]
        call = Call(q, all_k, all_v, plan, scale, gains, None, None, tail_k, tail_v, softcap)
        attend = ops.attend if step.observer is None else step.observer.decode
        return attend(call, backend).transpose(1, 2), None

    n_rows = plan.rows.shape[2]
    if n_rows == step.length:  # nothing was cached
        all_k, all_v = k, v
    if all_k.shape[2] > step.length:
        all_k, all_v = all_k[:, :, : step.length], all_v[:, :, : step.length]
    call = Call(q, all_k, all_v, plan, scale, gains, softcap=softcap)
    if step.twins is None or step.twin_plans is None:
        if step.observer is not None:
            step.observer.prefill(call, sliding_window, backend)
        return ops.attend(call, backend).transpose(1, 2), None
    index = step.twins[:, None, :, None].expand_as(k[:, :, n_rows:])
    plain = call._replace(q=q[:, :, :n_rows], gains=None)
    boosted = call._replace(
        q=q[:, :, n_rows:],
        k=all_k.scatter(2, index, k[:, :, n_rows:]),
        v=all_v.scatter(2, index, v[:, :, n_rows:]),
        plan=pick_plan(step.twin_plans, sliding_window),
    )
    if step.observer is not None:
        step.observer.prefill(boosted._replace(q=q), sliding_window, backend)
    outs = [ops.attend(branch, backend).transpose(1, 2) for branch in (plain, boosted)]
    return torch.cat(outs, dim=1), None


def pick_plan(plans: Plans, window: int | None) -> Plan:
    return plans[0] if window is None or plans[1] is None else plans[1]
