"""The caller's position ids: what RoPE gets of them, and the packed samples that they describe."""

import torch
from torch import Tensor

from tvai_mca.hf.runtime.prefill import Course
from tvai_mca.hf.runtime.request import Request


def sample_starts(request: Request, given: Tensor | None, batch: int, new: range) -> Tensor:
    """(B, new tokens): True where a row begins another sample, as TRL's packing makes them.

    transformers reads any jump in the ids so, unless there is a mask. MCA's own positions jump, so
    under MCA a sample begins where the ids return to their first value. `cu_seq_lens_q`, which
    collators make for FlashAttention, lists the starts outright.
    """
    opens = torch.zeros(batch, len(new), dtype=torch.bool, device="cpu")
    if (starts := request.inputs.get("cu_seq_lens_q")) is not None and batch == 1:
        return opens.index_fill(1, starts[1:-1].cpu().long(), True)
    if given is not None and given.ndim == 3:  # only a leading fourth axis counts tokens
        given = given[0] if len(given) == 4 else None
    if given is None or request.generating is not None or len(new) == 1:
        return opens
    mask = request.per_token("attention_mask", new.start, new.stop, batch)
    if request.settings.mca:
        ids, real = given.cpu().expand_as(opens), ~opens if mask is None else mask.bool()
        first = ids.gather(1, real.int().argmax(dim=1, keepdim=True))
        return (ids == first) & real & (real.cumsum(dim=1) > 1)
    if mask is None:
        opens[:, 1:] = given.cpu().diff() != 1
    return opens


def position_ids(given: Tensor | None, course: Course) -> Tensor:
    """What RoPE gets for the new tokens: the caller's positions, or under MCA ours."""
    tokens, new = course.history.tokens, slice(course.past, None)
    if course.history.scheme == "raster":
        own = tokens.indices[:, new]
        return own if given is None else given.expand(*given.shape[:-2], *own.shape)
    own, real = tokens.positions()[:, new], tokens.real[:, new]
    if given is not None and own.shape[1] > 1:
        steps, pairs = given.cpu().diff(), real[:, 1:] & real[:, :-1] & ~tokens.opens[:, new][:, 1:]
        if (pairs & (steps != 1) & (steps != own.diff())).any():
            raise ValueError(
                "MCA sets the positions itself, and these position_ids neither count the tokens "
                "nor start again at each packed sample"
            )
    return own


def next_position_ids(course: Course, last: Tensor | None) -> Tensor:
    """Those of the token after the pass. `last` is its last token's, unless they are indices."""
    tokens = course.history.tokens
    if course.history.scheme != "raster":  # the largest position so far, plus one
        return tokens.resize(tokens.length + 1).positions()[:, -1:]
    return (tokens.indices[:, -1:] if last is None else last) + 1
