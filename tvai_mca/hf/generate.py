"""What we put around stock `generate`, which itself runs unchanged."""

import copy
from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.compat import GET_PROCESSORS, implementation, pop_cache, resolved_generation_config
from tvai_mca.hf.decoders import our_decoders, restart_length
from tvai_mca.hf.families import TEXT_ONLY, family_of
from tvai_mca.hf.keywords import unknown_keywords
from tvai_mca.hf.observer import observer_of
from tvai_mca.hf.processors import with_cut_off
from tvai_mca.hf.reader import Source
from tvai_mca.hf.schedule import Generation
from tvai_mca.hf.settings import NAME, Settings, active_config, settings_of


def generate(
    model: Any,
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    stock = type(model).generate
    if "tvai" in kwargs:
        raise unknown_keywords("tvai")
    if not (decoders := our_decoders(model)):
        return stock(model, inputs, generation_config, *args, **kwargs)
    decoder, settings = decoders[0], settings_of(decoders[0].tvai_config)
    if (
        getattr(model.prepare_inputs_for_generation, "func", None)
        is not prepare_inputs_for_generation
    ):
        raise ValueError(
            f"{NAME} cannot generate once prepare_inputs_for_generation is replaced, "
            "as it is by peft's prompt and prefix tuning"
        )
    given = kwargs if inputs is None else kwargs | {"input_ids": inputs}
    kwargs = {name: value for name, value in kwargs.items() if name != "image_mask"}
    options = resolved_generation_config(model, generation_config, kwargs)
    if options.get_generation_mode(kwargs.get("assistant_model")) == "assisted_generation":
        raise ValueError(f"{NAME} does not support assisted decoding or prompt lookup")
    if options.cache_implementation in ("paged", "quantized"):
        raise ValueError(f"{NAME} does not take a {options.cache_implementation} cache")
    if not options.use_cache:  # the same scores, and each branch's history has to be kept somewhere
        generation_config = _turn_on("use_cache", generation_config, kwargs)
    watched = observer_of(decoder.tvai_config) is not None
    if watched and options.num_beams > 1:
        raise ValueError("the lens follows one sequence per row, so it takes no beam search")
    if watched or _would_break_capture(settings, decoder.device):
        generation_config = _turn_on("disable_compile", generation_config, kwargs)

    names = ("attention_mask", "inputs_embeds", "input_ids")
    length = next((given[name].shape[1] for name in names if given.get(name) is not None), 1)
    copies = max(options.num_beams, options.num_return_sequences)
    generation = Generation(
        Source(model.base_model, given, copies, chunked=bool(options.prefill_chunk_size)),
        settings,
        prompt_length=length if options.prefill_chunk_size else 0,
        budget=(options.max_new_tokens or max(options.max_length - length, 20)) - 1,
    )
    generation.restart_length, output = restart_length(model), None
    try:
        output = stock(model, inputs, generation_config, *args, tvai=generation, **kwargs)
    finally:
        generation.finish(decoder.embed_tokens, output)
    return output


def prepare_inputs_for_generation(
    model: Any,
    input_ids: Tensor,
    inputs_embeds: Tensor | None = None,
    tvai: Generation | None = None,
    **kwargs: Any,  # `generate` looks for `inputs_embeds` and `kwargs` by name
) -> dict[str, Any]:
    stock, mask = type(model).prepare_inputs_for_generation, kwargs.get("attention_mask")
    if tvai is not None and tvai.started:
        step, position_ids = tvai.next_step(input_ids)
        # Leave out whatever grows with the sequence, or a compiled step would be compiled again.
        pop_cache(kwargs)
        kept = {name: x for name, x in kwargs.items() if not name.endswith(_PER_TOKEN)}
        inputs = stock(model, input_ids, **kept)
        if step.contrast is not None:
            inputs["input_ids"] = inputs["input_ids"].repeat(1, 2)
        return _with_both_rows(inputs) | {
            "position_ids": position_ids,
            "use_cache": False,
            "tvai": step,
        }

    inputs = stock(model, input_ids, inputs_embeds=inputs_embeds, **kwargs)
    if tvai is None and implementation(model.config.get_text_config()) != NAME:
        return inputs
    inputs["attention_mask"] = mask  # for a static cache, the stock method has dropped it
    if tvai is None:
        config = active_config(model)
        if family_of(config) is not TEXT_ONLY and settings_of(config).gamma != 1:
            raise ValueError("only model.generate can contrast; call it, or configure gamma=1")
        return inputs
    describes_embeds = inputs_embeds is None or input_ids.shape[1] == inputs_embeds.shape[1]
    known = {"input_ids": input_ids if describes_embeds else None, "attention_mask": mask}
    tvai.source.inputs = {**tvai.source.inputs, **known}
    return _with_both_rows(inputs) | {"tvai": tvai}


def get_logits_processor(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    processors = getattr(type(model), GET_PROCESSORS)(model, generation_config, *args, **kwargs)
    generation = (kwargs.get("model_kwargs") or {}).get("tvai")
    if generation is None or generation.settings.gamma == 1:
        return processors
    return with_cut_off(processors, generation, sampling=generation_config.do_sample)


def call(model: Any, *args: Any, **kwargs: Any) -> Any:
    """What `generate` compiles as `model.__call__`. The stock one gives a hook its own graph."""
    return model(*args, **kwargs)


def after_model(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    contrast = getattr(kwargs.get("tvai"), "contrast", None)
    if contrast is not None:
        output["logits"] = contrast.combine(output.logits)
    return output


_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids")


def _would_break_capture(settings: Settings, device: torch.device) -> bool:
    """On CUDA a compiled step is captured as a graph, and only the kernels never read the host."""
    return device.type == "cuda" and ops.choose_backend(settings.backend, device) != "triton"


def _turn_on(option: str, generation_config: Any, kwargs: dict[str, Any]) -> Any:
    """Set an option where the user gave theirs: transformers warns if it gets both kinds."""
    if generation_config is None or option in kwargs:
        kwargs[option] = True
        return generation_config
    generation_config = copy.deepcopy(generation_config)
    setattr(generation_config, option, True)
    return generation_config


def _with_both_rows(inputs: dict[str, Any]) -> dict[str, Any]:
    if "logits_to_keep" in inputs:
        inputs["logits_to_keep"] = 2
    return inputs
