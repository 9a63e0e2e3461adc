"""What is known of a sequence's tokens, carried from one call to the next."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.models.families import TEXT_ONLY, family_of
from tvai_mca.hf.models.template import template_of
from tvai_mca.hf.runtime.request import Request
from tvai_mca.method.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class History:
    """The sequence may hold fewer tokens, if it was cropped, or more, which were generated.

    active: False for a language model that was given no `image_mask`.
    scheme: the positions that its keys were rotated with.
    labels: (B, prompt length), the prompt's segments; None if nothing needs them.
    """

    tokens: Tokens
    active: bool
    scheme: str
    labels: Tensor | None

    def select(self, entries: Tensor) -> "History":
        labels = None if self.labels is None else self.labels[entries]
        return dataclasses.replace(self, tokens=self.tokens.select(entries), labels=labels)


def continue_history(
    before: History | None,
    request: Request,
    config: Any,
    new: range,
    opens: Tensor,
    *,
    labelled: bool,
    generated: bool,
) -> History:
    """Take in the tokens `new`. Unless they are `generated`, everything so far becomes prompt.

    `opens`, (B, new tokens), marks where the position ids begin another sample.
    """
    active = (
        family_of(config) is not TEXT_ONLY
        or request.inputs.get("image_mask") is not None
        or (before is not None and before.active)
    )
    scheme, labelled = request.settings.positions if active else "raster", labelled and active
    if (labelled or scheme != "raster") and not generated:
        request = request.with_ids(config)
    tokens = _all_tokens(before, request, config, scheme, new, opens, labelled)
    if new.start:
        tokens = _with_masks(tokens, request, scheme)
    if scheme == "raster":
        tokens = tokens.with_gaps()
    labels = None
    if labelled and generated and before is not None and before.labels is not None:
        labels = before.labels[:, : new.start]
    elif labelled:
        labels = _labels(tokens, request, config)
    return History(tokens, active, scheme, labels)


def _all_tokens(
    before: History | None,
    request: Request,
    config: Any,
    scheme: str,
    new: range,
    opens: Tensor,
    labelled: bool,
) -> Tokens:
    if before is not None and (before.scheme == scheme or not before.active):
        earlier = before.tokens.resize(new.start)
    elif new.start and (scheme != "raster" or before is not None):
        raise ValueError(f"the cache was not filled with this model's {scheme} positions")
    elif not (new.start and labelled):
        earlier = Tokens.text(len(opens), new.start)
    elif any(request.covers(name, new.stop) for name in ("input_ids", "image_mask")):
        return request.tokens(config, scheme, 0, torch.nn.functional.pad(opens, (new.start, 0)))
    else:
        raise ValueError(
            "the cache was filled by another attention, so tvai_triton cannot find the images in "
            "it. Fill it with this model, or give generate the whole sequence."
        )
    return earlier.join(request.tokens(config, scheme, new.start, opens))


def _with_masks(tokens: Tokens, request: Request, scheme: str) -> Tokens:
    """A mask that covers the cached tokens too has the last word on them."""
    batch, length = tokens.ids.shape
    mask, marked = (
        request.per_token(name, 0, length, batch) if request.covers(name, length) else None
        for name in ("attention_mask", "image_mask")
    )
    tokens = tokens if mask is None else tokens._replace(real=mask.bool())
    if marked is None:
        return tokens
    image = marked.bool() & tokens.real
    if scheme != "raster" and not image.equal(tokens.image):
        raise ValueError("image_mask has changed for cached tokens, which have their positions")
    return tokens._replace(image=image)


def _labels(tokens: Tokens, request: Request, config: Any) -> Tensor:
    prompt = tokens._replace(real=tokens.real & request.in_prompt(tokens.indices))
    if (start := request.settings.instruction_start) is not None:
        return prompt.labels(lambda _: torch.tensor(start, device="cpu"))
    return prompt.labels(template_of(config).instruction_start)
