"""From the inputs of a model call to `Tokens`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvai_mca.hf.families import TEXT_ONLY, Family, family_of
from tvai_mca.hf.grids import Grid, Run
from tvai_mca.hf.settings import Settings
from tvai_mca.hf.template import find_marker, template_of
from tvai_mca.hf.tokens import UNKNOWN_ID, Tokens

_CHUNKS = "Pass whole images, and give prefill_chunk_size a value that does not split one."


class Source:
    """A call's inputs, on their way from the model that sees token ids to its decoder.

    A per-token input covers either the new tokens, or the sequence from its start. `copies` rows
    in a row stand for each row of the user's, as in beam search. A `chunked` prompt runs on.
    """

    def __init__(
        self, model: Any, inputs: Mapping[str, Any], copies: int = 1, chunked: bool = False
    ) -> None:
        self.model, self.inputs, self.copies, self.chunked = model, inputs, copies, chunked

    def per_token(self, name: str, start: int, stop: int, batch: int) -> Tensor | None:
        """Tokens [start, stop) of an input, on the host, as (batch, stop - start)."""
        given = self.inputs.get(name)
        if given is None:
            return None
        if not isinstance(given, Tensor) or given.ndim != 2:
            shape = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
            raise ValueError(
                f"tvai_triton needs {name} of shape (batch, length), and builds its own masks from "
                f"it; got {shape}"
            )
        may_run_on = self.chunked or name != "image_mask"  # as a static cache's mask does
        fits = given.shape[1] in (stop, stop - start) or (given.shape[1] > stop and may_run_on)
        if batch % len(given) or not fits:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}, for {batch} rows of {stop} tokens"
            )
        part = given[:, start:stop] if given.shape[1] >= stop else given
        return part.cpu().repeat_interleave(batch // len(given), dim=0)

    def covers(self, name: str, length: int) -> bool:
        return self.inputs.get(name) is not None and self.inputs[name].shape[-1] >= length


def read_tokens(
    source: Source, config: Any, scheme: str, start: int, stop: int, batch: int
) -> Tokens:
    """Describe tokens [start, stop)."""
    family, tokens = family_of(config), Tokens.text(batch, stop - start)
    read = functools.partial(source.per_token, start=start, stop=stop, batch=batch)
    ids, mask, types = read("input_ids"), read("attention_mask"), read("token_type_ids")
    real = tokens.real if mask is None else mask.bool()
    tokens = tokens._replace(ids=tokens.ids if ids is None else ids.long(), real=real)

    video = _is_token(tokens.ids, config, "video_token_id")
    if (image := read("image_mask")) is None:
        image = _is_token(tokens.ids, config, "image_token_id") | video
    tokens = tokens._replace(image=image.bool() & real)

    if scheme != "raster":  # MCA's mask replaces the family's own
        return _with_grids(tokens, video, source, family, scheme)
    if family.bidirectional is not None and types is not None:
        return tokens._replace(block=real & (types == (family.bidirectional == "images")))
    return tokens


def with_ids(source: Source, config: Any, settings: Settings) -> Source:
    """Where there are no ids, know the tokens that matter by their embedding, as the model does."""
    inputs = source.inputs
    if inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is None:
        return source
    find_images = inputs.get("image_mask") is None and family_of(config) is not TEXT_ONLY
    names = ("image_token_id", "video_token_id") if find_images else ()
    images = {getattr(config, name, None) for name in names} - {None}
    template = template_of(config) if settings.instruction_start is None else ()
    marks = {token for markers in template for marker in markers for token in marker}

    embeds, table = inputs["inputs_embeds"], source.model.get_input_embeddings()
    ids = torch.full(embeds.shape[:2], UNKNOWN_ID, device=embeds.device)
    for token in images | marks:
        if token < table.num_embeddings:
            row = table(torch.tensor(token, device=embeds.device)).to(embeds)
            ids.masked_fill_((embeds == row).all(dim=2), token)
    found = {"input_ids": ids}
    if find_images:
        found["image_mask"] = torch.isin(ids, ids.new_tensor(list(images)))
        if not found["image_mask"].any():
            raise ValueError(
                "tvai_triton cannot tell which of inputs_embeds are image tokens. "
                "Pass image_mask, a (batch, length) tensor that is True on them."
            )
    return Source(source.model, {**inputs, **found}, source.copies, source.chunked)


def instruction_start(tokens: Tokens, config: Any, settings: Settings) -> Tensor:
    """(B, 1): where each row's instruction starts, counted in real tokens."""
    if settings.instruction_start is not None:
        return torch.full((len(tokens.ids), 1), settings.instruction_start, device="cpu")
    ids, template = tokens.ids.where(tokens.real, UNKNOWN_ID), template_of(config)
    index = find_marker(ids, template.user_turn)
    if template.system_end:
        before_images = ids.where(tokens.image.cumsum(dim=1) == 0, UNKNOWN_ID)
        index = index.maximum(find_marker(before_images, template.system_end))
    return (tokens.real.cumsum(dim=1) - 1).gather(1, index.clamp(min=0)).where(index >= 0, 1)


def _is_token(ids: Tensor, config: Any, name: str) -> Tensor:
    token = None if family_of(config) is TEXT_ONLY else getattr(config, name, None)
    return torch.zeros_like(ids, dtype=torch.bool) if token is None else ids == token


def _with_grids(
    tokens: Tokens, video: Tensor, source: Source, family: Family, scheme: str
) -> Tokens:
    assert not isinstance(family.grids, str)  # refused when the settings were stored
    # A text token after each row keeps runs from joining across rows.
    kinds = np.pad((tokens.image * (1 + video))[:: source.copies].numpy(), ((0, 0), (0, 1)))
    flat = kinds.ravel()
    edges = np.flatnonzero(np.diff(flat, prepend=0))
    bounds = [(a, b) for a, b in zip(edges[:-1], edges[1:], strict=True) if flat[a]]  # noqa: RUF007
    if not bounds:
        return tokens
    runs = [Run(int(stop - start), flat[start] == 2) for start, stop in bounds]
    grids = iter(family.grids(source.model, runs, source.inputs))
    offsets_of = functools.cache(lambda grid: grid.offsets(scheme).cpu().numpy())
    advance, offset = np.ones_like(flat), np.zeros_like(flat)
    for (start, stop), run in zip(bounds, runs, strict=True):
        while start < stop:
            grid: Grid | None = next(grids, None)
            if grid is None or start + grid.size > stop:
                raise ValueError(
                    f"MCA needs whole grids, but a run of {run.length} image tokens is not made of "
                    f"this model's. {_CHUNKS}"
                )
            end = start + grid.size
            offset[start:end], advance[start:end] = offsets_of(grid), 0
            advance[end - 1], start = offsets_of(grid).max() + 1, end
    if next(grids, None) is not None:
        raise ValueError(f"MCA found more images than the image tokens hold. {_CHUNKS}")
    advance_and_offset = torch.from_numpy(np.stack([advance, offset])).view(2, *kinds.shape)
    per_row = advance_and_offset[:, :, :-1].repeat_interleave(source.copies, dim=1)
    return tokens._replace(advance=per_row[0], offset=per_row[1])
