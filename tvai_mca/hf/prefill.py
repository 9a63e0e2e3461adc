"""Planning any forward pass but `generate`'s decode steps: a prompt, more of one, or one token."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.adapters import refuse_activated_lora
from tvai_mca.hf.cache import adopt, make_room
from tvai_mca.hf.contrast import Contrast
from tvai_mca.hf.decoders import sliding_layers
from tvai_mca.hf.families import Family, family_of
from tvai_mca.hf.history import History, continue_history
from tvai_mca.hf.observer import observer_of
from tvai_mca.hf.position_ids import position_ids_for, refuse_packing
from tvai_mca.hf.reader import Source
from tvai_mca.hf.rows import Rows
from tvai_mca.hf.schedule import Generation
from tvai_mca.hf.settings import settings_of
from tvai_mca.hf.step import Plans, Step, layer_gains, to_device
from tvai_mca.hf.tokens import Tokens


def plan_prefill(
    decoder: Any,
    source: Source,
    embeds: Tensor,
    position_ids: Tensor | None,
    cache: Any,
    generation: Generation | None,
) -> tuple[Step, Rows]:
    """Plan the pass, make room for it in the cache, and return the rows for the decoder to run."""
    config, device, depth = decoder.tvai_config, embeds.device, decoder.config.num_hidden_layers
    family = family_of(config)
    settings = settings_of(config) if generation is None else generation.settings
    layers = None if cache is None else adopt(cache, depth)
    past = layers[0].length if layers else 0
    before = layers[0].history if layers and past else None
    batch, new = len(embeds), range(past, past + embeds.shape[1])

    generated = generation is None and before is not None and len(new) == 1
    ends_prompt = generation is None or new.stop >= generation.prompt_length
    may_boost = not decoder.training and any(any(settings.gains(i)) for i in range(depth))
    observer = observer_of(config) if ends_prompt else None
    labelled = may_boost or observer is not None
    history = continue_history(
        before, source, config, settings, new, batch, labelled=labelled, generated=generated
    )
    if settings.mca and not history.active:
        _require_image_mask(decoder, source)
    tokens, labels, last = history.tokens, history.labels, history.tokens.last_real()
    contrast = generation is not None and ends_prompt and history.active and not decoder.training
    contrast = contrast and settings.gamma != 1
    boosts = may_boost and history.active
    boost_in_place = boosts and ends_prompt and not contrast

    if generation is None:
        refuse_packing(position_ids, history, past, source)
    rows, first = (
        Rows(embeds, position_ids_for(position_ids, history, new, family).to(device)),
        past,
    )
    if before is not None and (earlier := before.boosted_before(past)) is not None:
        if generated:
            history = _with_boosted(history, before.boosted_from, earlier.join(rows))
        else:
            rows, first = earlier.join(rows), before.boosted_from
    _check_blocks(tokens, first, family)
    if family.token_mask is not None and tokens.image[:, first:past].any():
        # Running an image token again would need the features that the decoder added to it.
        raise ValueError("this model needs a cached prefix that ends with text")

    sliding = sliding_layers(decoder)
    window = getattr(decoder.config, "sliding_window", None) or None

    def plans(queries: Tensor, boost: bool) -> Plans:
        boosted, prefix = (queries == last) & boost, family.bidirectional == "prefix"
        return to_device(tokens.plans(queries, boosted, labels, window, prefix), device)

    queries = torch.arange(first, new.stop, device="cpu").expand(batch, -1)
    gains = layer_gains(settings, depth, device) if boosts else (None,) * depth
    step = Step(plans(queries, boost_in_place), gains, window, settings.backend)
    step.length, step.redone, step.sliding = new.stop, past - first, sliding
    if observer is not None and observer.begin(step, history, plans, generation is not None):
        step.observer = observer
    if layers is None:
        return step, rows

    step.cache, step.layers = cache, layers
    twins = queries[:, :0]
    if contrast:
        refuse_activated_lora(decoder)
        twins = tokens.touched_by_boost()
        rows = rows.join(rows.take((twins - first).clamp(min=0)))
        step.contrast, step.twins = Contrast(settings.gamma, settings.cutoff), twins.to(device)
        step.twin_plans = plans(twins, True)
    elif boost_in_place and history.boosted_rows is None:
        touched = tokens.touched_by_boost()
        start = max(first, int(touched.where(tokens.real.gather(1, touched), new.stop - 1).min()))
        history = _with_boosted(history, start, rows.cut(start - first))
    if generation is not None and ends_prompt:
        step.last_rows = _last_rows(tokens, twins, first).to(device)
        generation.start(step, history, rows.take(last - first).position_ids)
    make_room(layers, new.stop)
    step.history = history
    tail = layers[0].capacity + torch.arange(twins.shape[1], device="cpu")
    step.slots = torch.cat([queries[0], tail]).to(device)
    return step, rows


def _require_image_mask(decoder: Any, source: Source) -> None:
    """Only token ids outside training are surely text, which MCA leaves as it is."""
    if decoder.training or source.inputs.get("input_ids") is None:
        raise ValueError(
            "MCA is configured, but no image_mask says which tokens are image; for text alone, "
            "pass one that is all False. Trainer keeps it only with remove_unused_columns=False."
        )


def _with_boosted(history: History, start: int, rows: Rows) -> History:
    kept = rows._replace(embeds=rows.embeds.detach().clone())  # not a view of the whole prompt
    return dataclasses.replace(history, boosted_from=start, boosted_rows=kept)


def _last_rows(tokens: Tokens, twins: Tensor, first: int) -> Tensor:
    """The decoder's row for each entry's last real token, and for its twin if there is one."""
    last = tokens.last_real()
    if (last < first).any() or (tokens.real.gather(1, twins) & (twins < first)).any():
        raise ValueError(
            "generate needs the end of every row's prompt among the tokens that it runs last. "
            "Pad on the left, and give each row at least one token that is not in the cache."
        )
    if not twins.shape[1]:
        return last - first
    twin = tokens.length + (twins == last).int().argmax(dim=1, keepdim=True)
    return torch.cat([last, twin], dim=1) - first


def _check_blocks(tokens: Tokens, first: int, family: Family) -> None:
    """Cached tokens cannot look ahead, so a bidirectional block must come in one piece."""
    if first and (tokens.block[:, first - 1] & tokens.block[:, first]).any():
        raise ValueError(
            f"the cache ends inside a bidirectional block, at token {first}. "
            "Pass the block whole, and give prefill_chunk_size a value that does not split it."
        )
    after_suffix = (tokens.real & ~tokens.block).cumsum(dim=1) > 0
    if family.bidirectional == "prefix" and (tokens.block & after_suffix).any():
        raise ValueError("token_type_ids must be 0 on the leading prefix only")
