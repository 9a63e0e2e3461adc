"""A user's own decode loop, which calls the model with one token after another.

The first such call is a prefill, which checks everything. For as long as the later ones differ from
it only in their token, they take steps that are planned ahead, as those of `generate` are.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca.hf.models.families import Blocks
from tvai_mca.hf.runtime.observer import observer_of
from tvai_mca.hf.runtime.request import Request
from tvai_mca.hf.runtime.sequence import Sequence
from tvai_mca.hf.runtime.steps import Steps

_DESCRIBE_TOKENS = ("image_mask", "boost_from", "cu_seq_lens_q")


class Loop(NamedTuple):
    """What a sequence keeps between two such calls. Anything else that changes it ends the loop."""

    conditions: tuple[Any, ...]
    steps: Steps


def conditions_of(
    decoder: Any, request: Request, like: Tensor, blocks: Blocks | None
) -> tuple[Any, ...] | None:
    """What must stay the same from call to call; None for a call that no planned step can serve.

    `like` is the call's token ids or embeddings.
    """
    settings, names = request.settings, (*_DESCRIBE_TOKENS, blocks.keyword if blocks else "")
    if (
        like.shape[1] != 1
        or request.generating is not None
        or decoder.training
        or torch.is_grad_enabled()
        or observer_of(decoder.tvai_config) is not None
        or any(request.inputs.get(name) is not None for name in names)
        or any(table.requires_grad for table in settings.tables.values())  # it may change in place
    ):
        return None
    return id(decoder), len(like), like.device, torch.is_inference_mode_enabled(), settings


def agrees_with_mask(sequence: Sequence, request: Request) -> bool:
    """Whether any attention mask says what the plans assume. To know, it has to be read."""
    if request.inputs.get("attention_mask") is None:
        return True
    assert sequence.history is not None
    real, stop = sequence.history.tokens.real, sequence.length + 1
    start = 0 if request.covers("attention_mask", stop) else stop - 1
    mask = request.per_token("attention_mask", start, stop, len(real))
    known = torch.nn.functional.pad(real, (0, stop - real.shape[1]), value=True)
    return mask is not None and mask.bool().equal(known[:, start:])
