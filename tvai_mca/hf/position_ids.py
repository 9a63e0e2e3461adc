"""The position ids that the decoder's RoPE gets: the caller's, or under MCA ours."""

import torch
from torch import Tensor

from tvai_mca.hf.families import Family
from tvai_mca.hf.history import History
from tvai_mca.hf.reader import Source


def position_ids_for(given: Tensor | None, history: History, new: range, family: Family) -> Tensor:
    batch = len(history.tokens.ids)
    if history.scheme != "raster":
        return history.tokens.positions()[:, new.start :].clamp(min=0)
    ids = torch.arange(new.start, new.stop, device="cpu") if given is None else given
    if family.multi_axis:  # a leading fourth axis only serves transformers' masks
        return (ids[-3:] if ids.ndim == 3 else ids).expand(3, batch, len(new))
    return ids.expand(batch, len(new))


def refuse_packing(given: Tensor | None, history: History, past: int, source: Source) -> None:
    """Without a mask, transformers reads a jump in the position ids as the next packed sample."""
    mca = history.scheme != "raster"
    if given is not None and given.ndim == 3:
        given = given[0] if len(given) == 4 else None
    if given is None or (source.inputs.get("attention_mask") is not None and not mca):
        return
    real, steps = history.tokens.real[:, past:], given.cpu().diff()
    pairs = real[:, 1:] & real[:, :-1]
    own_steps = history.tokens.positions()[:, past:].diff()
    if (pairs & (steps != 1)).any() and (pairs & (steps != own_steps)).any():
        raise ValueError(
            "tvai_triton does not take packed samples, which these position_ids describe. "
            + ("MCA sets the positions itself." if mca else "Pad, and pass an attention_mask.")
        )
