"""The wrappers around stock `generate`, which itself runs unchanged."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor

from tvai_mca import ops
from tvai_mca.hf.compat import implementation, pop_cache, resolved_generation_config
from tvai_mca.hf.config import NAME, active_config, settings_of
from tvai_mca.hf.decoding import graphs
from tvai_mca.hf.decoding.generation import Generation
from tvai_mca.hf.decoding.processors import with_cut_off
from tvai_mca.hf.models.decoders import our_decoders
from tvai_mca.hf.models.families import TEXT_ONLY, family_of
from tvai_mca.hf.runtime.observer import observer_of
from tvai_mca.hf.runtime.probe import Probe, decoder_inputs
from tvai_mca.hf.runtime.request import OURS, Generating, Request, by_name
from tvai_mca.method.branch import with_noise

Stock = Callable[..., Any]
_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids")
_PIXELS = ("pixel_values", "image_patches")


def generate(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(kwargs.get("tvai"), Probe) or not (decoders := our_decoders(model)):
        return stock(model, *args, **kwargs)
    decoder, kwargs = decoders[0], by_name(model, "generate", args, kwargs)
    given = kwargs if kwargs.get("inputs") is None else kwargs | {"input_ids": kwargs["inputs"]}
    if isinstance(outer := given.get("tvai"), Generation):  # a larger model has handed the call on
        given = given | {name: outer.request.inputs.get(name) for name in OURS}
    settings = settings_of(decoder.tvai_config, given.get("tvai"))
    kwargs = {name: value for name, value in kwargs.items() if name not in OURS}
    options = resolved_generation_config(model, kwargs)
    watched = observer_of(decoder.tvai_config) is not None
    _refuse(model, options, given, watched)
    if not options.use_cache:  # the same scores, and each branch's history has to be kept somewhere
        _turn_on("use_cache", kwargs)
    if uncaptured := watched or _would_break_capture(settings.backend, decoder):
        _turn_on("disable_compile", kwargs)

    noisy = None
    if isinstance(outer, Generation) and outer.request.generating is not None:
        noisy = outer.request.generating.noisy
    elif settings.against == "noisy_image" and settings.gamma != 1 and not decoder.training:
        noisy = _noisy_inputs(stock, model, kwargs)
    names = ("attention_mask", "inputs_embeds", "input_ids")
    length = next((given[name].shape[1] for name in names if given.get(name) is not None), 1)
    generating = Generating(
        copies=max(options.num_beams, options.num_return_sequences),
        prompt_length=length if options.prefill_chunk_size else 0,
        budget=(options.max_new_tokens or max(options.max_length - length, 20)) - 1,
        noisy=noisy,
    )
    request = Request(model.base_model, given, settings, generating)
    generation = Generation(model, decoder, request, not (uncaptured or options.disable_compile))
    keeps_cache = options.return_dict_in_generate or pop_cache(dict(given)) is not None
    output = None
    with contextlib.nullcontext() if isinstance(outer, Generation) else graphs.in_use():
        try:
            output = stock(model, **kwargs, tvai=generation)
        finally:
            generation.finish(output, keeps_cache)
    return output


def prepare_inputs(
    stock: Stock, model: Any, /, input_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `prepare_inputs_for_generation`."""
    generation, mask = kwargs.pop("tvai", None), kwargs.get("attention_mask")
    if isinstance(generation, Probe):
        return stock(model, input_ids, *args, **kwargs) | {"tvai": generation}
    if generation is not None and generation.request.handover is not None:
        step, position_ids = generation.next_step(input_ids)
        # Leave out whatever grows with the sequence, or a compiled step would be compiled again.
        pop_cache(kwargs)
        kept = {name: x for name, x in kwargs.items() if not name.endswith(_PER_TOKEN)}
        inputs = generation.prepared(
            stock, model, input_ids, *args, **kept | {"inputs_embeds": None}
        )
        ids, shape = inputs["input_ids"], position_ids.shape[-2:]
        ids = torch.cat([ids] * (shape.numel() // len(ids)), dim=1).view(shape)  # for each branch
        own = {"input_ids": ids, "position_ids": position_ids, "use_cache": False}
        return _with(inputs, generation, step) | own | {"tvai_replay": generation.replay}

    inputs = stock(model, input_ids, *args, **kwargs)
    if generation is None and implementation(model.config.get_text_config()) != NAME:
        return inputs
    inputs["attention_mask"] = mask  # for a static cache, the stock method has dropped it
    if generation is None:
        config = active_config(model)
        if family_of(config) is not TEXT_ONLY and settings_of(config).gamma != 1:
            raise ValueError("only model.generate can contrast; call it, or configure gamma=1")
        return inputs
    request, embeds = generation.request, kwargs.get("inputs_embeds")
    if request.generating.prompt_length and (given := kwargs.get("position_ids")) is not None:
        _check_chunk(given, len(input_ids))
    ids = input_ids if embeds is None or input_ids.shape[1] == embeds.shape[1] else None
    request.inputs = {**request.inputs, "input_ids": ids, "attention_mask": mask}
    return _with(inputs, generation, request)


def call(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the model's call. In `generate`, two rows of logits are those of the two branches."""
    contrast, replay = kwargs.pop("tvai_contrast", None), kwargs.pop("tvai_replay", None)
    if replay is None:
        output = stock(model, *args, **kwargs)
    else:
        output = replay.run(functools.partial(stock, model, *args), kwargs)
    if contrast is not None and output.logits.shape[1] == 2 and _ends_prompt(kwargs["tvai"]):
        output["logits"] = contrast.combine(output.logits)
    return output


def check_keywords(stock: Stock, model: Any, /, model_kwargs: dict[str, Any]) -> None:
    stock(model, {k: x for k, x in model_kwargs.items() if not isinstance(x, Generation | Probe)})


def get_processors(
    stock: Stock, model: Any, /, generation_config: Any, *args: Any, **kwargs: Any
) -> Any:
    processors = stock(model, generation_config, *args, **kwargs)
    generation = (kwargs.get("model_kwargs") or {}).get("tvai")
    if not isinstance(generation, Generation):
        return processors
    for own in processors:
        if isinstance(own, UnbatchedClassifierFreeGuidanceLogitsProcessor) and own.model is model:
            own.model = functools.partial(model, tvai=vars(generation.request.settings))
    if generation.contrast.gamma == 1:
        return processors
    return with_cut_off(processors, generation.contrast, sampling=generation_config.do_sample)


def _noisy_inputs(stock: Stock, model: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Begin the same call with noise on its pixels, so that each model encodes them its way."""
    pixels = {
        name: with_noise(x)
        for name, x in kwargs.items()
        if any(word in name for word in _PIXELS) and isinstance(x, Tensor) and x.is_floating_point()
    }
    if not pixels or kwargs.get("mm_encoder_outputs"):
        return None
    own = {name: x for name, x in (kwargs | pixels).items() if name != "streamer"}
    _turn_on("disable_compile", own)
    return decoder_inputs(stock, model, **own)


def _with(inputs: dict[str, Any], generation: Generation, tvai: Any) -> dict[str, Any]:
    if "logits_to_keep" in inputs:
        inputs["logits_to_keep"] = 2
    return inputs | {"tvai": tvai, "tvai_contrast": generation.contrast}


def _ends_prompt(tvai: Any) -> bool:
    return not isinstance(tvai, Request) or tvai.handover is not None


def _refuse(model: Any, options: Any, given: dict[str, Any], watched: bool) -> None:
    if "prepare_inputs_for_generation" in vars(model) and _is_replaced(model):
        raise ValueError(
            f"{NAME} cannot generate once prepare_inputs_for_generation is replaced, "
            "as it is by peft's prompt and prefix tuning"
        )
    if options.get_generation_mode(given.get("assistant_model")) == "assisted_generation":
        raise ValueError(f"{NAME} does not support assisted decoding or prompt lookup")
    if options.cache_implementation in ("paged", "quantized"):
        raise ValueError(f"{NAME} does not take a {options.cache_implementation} cache")
    if given.get("generation_mode") == "image":
        raise ValueError(f"{NAME} generates text, not images")
    if given.get("boost_from") is not None:
        raise ValueError("boost_from is for scoring with model(...); generate finds it by itself")
    if watched and options.num_beams > 1:
        raise ValueError("the lens follows one sequence per row, so it takes no beam search")


def _check_chunk(position_ids: Tensor, batch: int) -> None:
    if position_ids.ndim == 3 and position_ids.shape[1] != batch:
        raise ValueError(
            "this release of transformers cuts M-RoPE positions along the batch, not the tokens; "
            "upgrade it, or leave out prefill_chunk_size"
        )


def _is_replaced(model: Any) -> bool:
    method = getattr(model.prepare_inputs_for_generation, "__func__", None)
    return method is not type(model).prepare_inputs_for_generation


def _would_break_capture(backend: str | None, decoder: Any) -> bool:
    """On CUDA a compiled step is captured as a graph, and only the kernels never read the host."""
    if decoder.device.type != "cuda":
        return False
    dim = max(getattr(getattr(layer, "self_attn", None), "head_dim", 0) for layer in decoder.layers)
    return ops.choose_backend(backend, decoder.device, dim) != "triton"


def _turn_on(option: str, kwargs: dict[str, Any]) -> None:
    """Set an option where the user gave theirs: transformers warns if it gets both kinds."""
    if kwargs.get("generation_config") is None or option in kwargs:
        kwargs[option] = True
    else:
        kwargs["generation_config"] = copy.deepcopy(kwargs["generation_config"])
        setattr(kwargs["generation_config"], option, True)
