"""Hooks on a forward pass: one where the token ids are, and two around the decoder."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.cache import commit, new_cache
from tvai_mca.hf.compat import CACHE, implementation, pop_cache
from tvai_mca.hf.decoders import check_vouched_for
from tvai_mca.hf.families import family_of
from tvai_mca.hf.keywords import check_keywords, unknown_keywords
from tvai_mca.hf.marks import check_mca_applies
from tvai_mca.hf.prefill import plan_prefill
from tvai_mca.hf.reader import Source
from tvai_mca.hf.rows import spread, take
from tvai_mca.hf.schedule import Generation
from tvai_mca.hf.settings import NAME
from tvai_mca.hf.step import Step

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def before_model(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Send the model's inputs along to its decoder, which gets embeddings only."""
    if kwargs.get("tvai") is not None or implementation(model.config.get_text_config()) != NAME:
        return args, kwargs
    source = Source(model, _by_name(model, args, kwargs))
    return args, {name: x for name, x in kwargs.items() if name != "image_mask"} | {"tvai": source}


def hooked_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`before_model` for a top-level model, whose hooks peft skips by calling `forward`."""
    args, kwargs = before_model(model, args, kwargs)
    return type(model).forward(model, *args, **kwargs)


def before_decoder(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if isinstance(kwargs.get("tvai"), Step):  # a decode step of `generate`, planned ahead
        return args, kwargs | {"return_dict": True}
    if (name := implementation(decoder.config)) is None:
        raise ValueError(
            "this model's attention was reset, as it is when its config goes into another one; "
            "call set_attn_implementation, and give the other a copy"
        )
    if name != NAME:
        check_mca_applies(decoder.tvai_config)
        return args, kwargs
    return (), _plan(decoder, _by_name(decoder, args, kwargs))


@torch.compiler.disable
def _plan(decoder: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The decoder's keywords. It gets no mask and no cache: the step stands for both."""
    config, sent = decoder.config, inputs.pop("tvai", None)
    if not isinstance(sent, Source | Generation | None):
        raise unknown_keywords("tvai")
    check_vouched_for(decoder)
    family = family_of(decoder.tvai_config)
    generation = sent if isinstance(sent, Generation) else None
    source = sent.source if generation is not None else sent or Source(decoder, dict(inputs))
    if _option(inputs, config, "output_attentions"):
        raise ValueError(f"{NAME} never forms attention weights; use tvai_mca.lens for their sums")
    causal = inputs.get("is_causal", getattr(decoder.layers[0].self_attn, "is_causal", True))
    if (causal is False and family.bidirectional is None) or not getattr(config, "is_causal", True):
        raise ValueError(f"{NAME} needs a causal decoder, and this {config.model_type} is not")
    if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")

    ids, embeds = inputs.pop("input_ids", None), inputs.get("inputs_embeds")
    embeds = decoder.embed_tokens(ids) if embeds is None else embeds
    cache = _cache(decoder, inputs)
    inputs.pop("image_mask", None)
    check_keywords(inputs, decoder, source.model)
    step, rows = plan_prefill(
        decoder, source, embeds, inputs.get("position_ids"), cache, generation
    )
    step.return_dict = _option(inputs, config, "return_dict")
    if family.token_mask is not None and inputs.get(family.token_mask) is not None:
        inputs[family.token_mask] = _pad_token_mask(inputs[family.token_mask], step)
    return inputs | {
        "inputs_embeds": rows.embeds,
        "position_ids": rows.position_ids,
        "attention_mask": None,
        "use_cache": False,
        "return_dict": True,
        "tvai": step,
    }


def after_decoder(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Hand back the cache, and only the rows that the caller asked for."""
    step = kwargs.get("tvai")
    if not isinstance(step, Step):
        return output
    if step.history is not None:
        _commit(step)
    fields, hidden = dict(output), output.last_hidden_state
    if step.last_rows is not None:
        fields["last_hidden_state"] = take(hidden, step.last_rows)
    elif step.redone:
        fields["last_hidden_state"] = hidden[:, step.redone :]
    if fields.get("hidden_states") is not None:
        states = fields["hidden_states"]
        fields["hidden_states"] = tuple(h if h is None else _new_rows(h, step) for h in states)
    output = type(output)(**fields | {CACHE: step.cache})
    return output if step.return_dict else output.to_tuple()


@torch.compiler.disable
def _commit(step: Step) -> None:
    """Only now, so that an interrupted pass leaves the cache as it was."""
    assert step.layers is not None
    assert step.length is not None
    commit(step.layers, step.length)
    step.layers[0].history = step.history


def _new_rows(hidden: Tensor, step: Step) -> Tensor:
    """The new tokens' states; in contrast, those of the boosted branch."""
    if step.length is None:
        return hidden[:, -1:]
    n_rows = step.plans[0].rows.shape[2]
    if step.twins is not None:
        index = step.twins - (step.length - n_rows)
        hidden = hidden.scatter(
            1, spread(index.where(index >= 0, n_rows), hidden), hidden[:, n_rows:]
        )
    return hidden[:, step.redone : n_rows]


def _cache(decoder: Any, inputs: dict[str, Any]) -> Any:
    cache = pop_cache(inputs)
    if decoder.training and decoder.gradient_checkpointing and torch.is_grad_enabled():
        if cache is not None and cache.get_seq_length():
            raise ValueError("a filled cache cannot be continued under gradient checkpointing")
        return None
    if cache is None and _option(inputs, decoder.config, "use_cache"):
        return new_cache()
    return cache


def _pad_token_mask(mask: Tensor, step: Step) -> Tensor:
    """Cover the rows that we add, which must not be among those that the mask marks."""
    n_twins = 0 if step.twins is None else step.twins.shape[1]
    if n_twins and step.last_rows is not None:
        last = step.last_rows[:, :1].to(mask.device) - step.redone
        if mask.gather(1, last.clamp(min=0)).any():
            raise ValueError("contrast on this model needs a prompt that ends with text")
    return torch.nn.functional.pad(mask, (step.redone, n_twins))


def _option(inputs: dict[str, Any], config: Any, name: str) -> Any:
    return getattr(config, name, None) if inputs.get(name) is None else inputs[name]


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs
