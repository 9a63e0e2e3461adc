"""A call's inputs, on their way from the model that sees token ids to its decoder."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca.hf.compat import implementation
from tvai_mca.hf.config import NAME, settings_of
from tvai_mca.hf.models.families import TEXT_ONLY, family_of
from tvai_mca.hf.models.template import image_marks_of, template_of
from tvai_mca.method.grids import with_grids
from tvai_mca.method.settings import Settings
from tvai_mca.method.tokens import UNKNOWN_ID, Tokens

if TYPE_CHECKING:
    from tvai_mca.hf.runtime.observer import Observer
    from tvai_mca.hf.runtime.sequence import Sequence
    from tvai_mca.hf.runtime.steps import Steps

# The keywords that we add to a model's own.
OURS = ("tvai", "image_mask", "boost_from")


class Generating(NamedTuple):
    """What the prefill needs to know of a call of `generate`.

    copies: the rows that stand for each of the user's, as in beam search.
    prompt_length: 0, unless the prompt comes in chunks.
    budget: the most decode steps.
    noisy: for VCD, the decoder's inputs when the images have noise; None if there are no pixels.
    """

    copies: int
    prompt_length: int
    budget: int
    noisy: Mapping[str, Any] | None = None


class Handover(NamedTuple):
    """From the pass that ends a prompt to `generate`."""

    sequence: "Sequence"
    steps: "Steps"
    observer: "Observer | None"


class Request:
    """It travels as the keyword `tvai`, so that no state of a call rests on a module.

    A per-token input covers either the new tokens, or the sequence from its start. The pass that
    ends a prompt of `generate` sets `handover`.
    """

    def __init__(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        settings: Settings,
        generating: Generating | None = None,
    ) -> None:
        self.model, self.inputs = model, inputs
        self.settings, self.generating = settings, generating
        self.boost_from = _checked_boost_from(inputs.get("boost_from"))
        self.handover: Handover | None = None

    @classmethod
    def of_call(cls, model: Any, config: Any, inputs: Mapping[str, Any]) -> "Request":
        return cls(model, inputs, settings_of(config, inputs.get("tvai")))

    def per_token(self, name: str, start: int, stop: int, batch: int) -> Tensor | None:
        """Tokens [start, stop) of an input, on the host, as (batch, stop - start)."""
        given = self.inputs.get(name)
        if given is None:
            return None
        if not isinstance(given, Tensor) or given.ndim != 2:
            shape = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
            raise ValueError(
                f"{NAME} needs {name} of shape (batch, length), and builds its own masks from it; "
                f"got {shape}"
            )
        chunked = self.generating is not None and self.generating.prompt_length > 0
        may_run_on = chunked or name != "image_mask"  # as a static cache's mask does
        fits = given.shape[1] in (stop, stop - start) or (given.shape[1] > stop and may_run_on)
        if batch % len(given) or not fits:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}, for {batch} rows of {stop} tokens"
            )
        part = given[:, start:stop] if given.shape[1] >= stop else given
        return part.cpu().repeat_interleave(batch // len(given), dim=0)

    def covers(self, name: str, length: int) -> bool:
        return self.inputs.get(name) is not None and self.inputs[name].shape[-1] >= length

    def in_prompt(self, indices: Tensor) -> Tensor:
        """Which of these tokens, (B, n), are not part of an answer that the call scores."""
        if self.boost_from is None:
            return torch.ones_like(indices, dtype=torch.bool)
        if len(self.boost_from) not in (1, len(indices)):
            raise ValueError(
                f"boost_from has {len(self.boost_from)} values for {len(indices)} rows"
            )
        return indices <= self.boost_from

    def tokens(self, config: Any, scheme: str, start: int, opens: Tensor) -> Tokens:
        """Describe the tokens from `start` on. `opens` has an entry for each."""
        (batch, count), family = opens.shape, family_of(config)
        read = functools.partial(self.per_token, start=start, stop=start + count, batch=batch)
        tokens, ids, mask = Tokens.text(batch, count), read("input_ids"), read("attention_mask")
        ids = tokens.ids if ids is None else ids.long()
        real = tokens.real if mask is None else mask.bool()
        prompt = self.in_prompt(start + tokens.indices)
        if (image := read("image_mask")) is None:
            image = torch.isin(ids, ids.new_tensor(family.token_ids(config)))
        tokens = tokens._replace(
            ids=ids, real=real, image=image.bool() & real & prompt, opens=opens
        )

        if scheme != "raster":  # MCA's mask replaces the family's own
            grids = family.grids
            assert not isinstance(grids, str)  # refused with the settings
            video = torch.isin(ids, ids.new_tensor(family.token_ids(config, ["video_token_id"])))
            copies = self.generating.copies if self.generating else 1
            return with_grids(
                tokens, video, lambda runs: grids(self.model, runs, self.inputs), scheme, copies
            )
        blocks = family.blocks_of(config)
        if blocks is not None and (types := read(blocks.keyword)) is not None:
            return tokens._replace(block=prompt & torch.isin(types, types.new_tensor(blocks.types)))
        return tokens

    def with_ids(self, config: Any) -> "Request":
        """Without ids, know the tokens that matter by their embedding, as the model does."""
        inputs, family = self.inputs, family_of(config)
        find_images = inputs.get("image_mask") is None and family is not TEXT_ONLY
        images = family.token_ids(config) if find_images else []
        if find_images and not images:
            raise ValueError(f"this model's config has no {family.tokens[0]}; pass image_mask")
        if inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is None:
            return self
        template = template_of(config) if self.settings.instruction_start is None else ()
        marks = {token for markers in template for marker in markers for token in marker}
        marks.update(image_marks_of(config) if self.settings.against == "no_image" else ())
        embeds, table = inputs["inputs_embeds"], self.model.get_input_embeddings()
        ids = torch.full(embeds.shape[:2], UNKNOWN_ID, device=embeds.device)
        for token in marks.union(images):
            if token < table.num_embeddings:
                row = table(torch.tensor(token, device=embeds.device)).to(embeds)
                ids.masked_fill_((embeds == row).all(dim=2), token)
        if find_images and not torch.isin(ids, ids.new_tensor(images)).any():
            raise ValueError(
                f"{NAME} cannot tell which of inputs_embeds are image tokens. "
                "Pass image_mask, a (batch, length) tensor that is True on them."
            )
        found = copy.copy(self)
        found.inputs = {**inputs, "input_ids": ids}
        return found


def send_along(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the model that sees token ids. Its decoder gets only embeddings, so add a request."""
    if not is_ours(kwargs.get("tvai")) and implementation(model.config.get_text_config()) == NAME:
        request = _request(model, by_name(model, "forward", args, kwargs))
        kwargs = {name: x for name, x in kwargs.items() if name not in OURS} | {"tvai": request}
    return stock(model, *args, **kwargs)


def is_ours(tvai: Any) -> bool:
    """Whether the keyword `tvai` comes from our own code, and not from a user."""
    return tvai is not None and type(tvai).__module__.startswith("tvai_mca.hf.")


def by_name(
    module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments as keywords. A subclass that takes `*args` has its base's names."""
    if not args:
        return kwargs
    methods = (vars(cls)[method] for cls in type(module).__mro__ if method in vars(cls))
    for function in methods:
        parameters = list(inspect.signature(function).parameters.values())[1 : 1 + len(args)]
        names = [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]
        if len(names) == len(args):
            return dict(zip(names, args, strict=True)) | kwargs
    raise TypeError(f"{method} got {len(args)} positional arguments; pass them by name")


@torch.compiler.disable
def _request(model: Any, inputs: dict[str, Any]) -> Request:
    return Request.of_call(model, model.config, inputs)


def _checked_boost_from(value: Any) -> Tensor | None:
    """As (B or 1, 1) on the host."""
    if value is None:
        return None
    first = torch.as_tensor(value).cpu()
    if (
        first.is_floating_point()
        or first.dtype == torch.bool
        or first.ndim > 1
        or (first < 0).any()
    ):
        raise ValueError(f"boost_from must be a token's index, or one for each row; got {value!r}")
    return first.long().view(-1, 1)
