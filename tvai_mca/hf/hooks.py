"""Setting up a model that asks for our attention, or refusing it."""

import functools
from typing import Any

from tvai_mca.hf import forward, generate
from tvai_mca.hf.compat import GET_PROCESSORS, REPLICATE, implementation, set_implementation
from tvai_mca.hf.decoders import check_decoder, our_decoders, unsupported
from tvai_mca.hf.families import FAMILIES
from tvai_mca.hf.settings import NAME, settings_of, store_settings

_GENERATOR_METHODS = {
    "generate": generate.generate,
    "prepare_inputs_for_generation": generate.prepare_inputs_for_generation,
    GET_PROCESSORS: generate.get_logits_processor,
    "__call__": generate.call,
}


def set_up(model: Any) -> None:
    """Set up one model whose parts are set up already. Doing it again changes nothing."""
    config, parts = model.config, list(model.modules())
    decoders = our_decoders(model)
    passed_over = [part for part in parts if "tvai_passed_over" in vars(part)]
    if not (decoders or passed_over or implementation(config) == NAME):
        return
    # Some checkpoints give their tower the model type of the whole.
    known = config.model_type in FAMILIES and bool(decoders or config.sub_configs)
    modalities = {"image", "video"}.intersection(model.input_modalities)
    text_alone = any(decoder.config is config for decoder in decoders)
    multimodal = bool(config.sub_configs or (modalities and not text_alone))
    if multimodal and not known and (decoders or model.can_generate()):
        raise ValueError(
            f"{NAME} does not support {config.model_type} models. It supports "
            f"{', '.join(FAMILIES)}, and families added with tvai_mca.register_family."
        )

    text_config = config.get_text_config()
    if decoders:
        if model is decoders[0]:
            check_decoder(model)
        for decoder in decoders:
            if known or not hasattr(decoder, "tvai_config"):
                decoder.tvai_config = config if known else decoder.config
        _hook(model, parts, model is decoders[0], known)
    elif any(part.config is text_config for part in passed_over) if known else model.can_generate():
        raise unsupported(text_config, "it is not a Llama-style stack of attention layers")
    elif not known:  # a vision tower, which keeps transformers' own attention
        stock = model.get_correct_attn_implementation(None, is_init_check=True)
        for own in (config, *(getattr(config, name) for name in config.sub_configs)):
            if own is not None and implementation(own) == NAME:
                set_implementation(own, stock)
                model.tvai_passed_over = True


def _hook(model: Any, parts: list[Any], decoder: bool, known: bool) -> None:
    def is_first(role: str) -> bool:
        if any(role in getattr(part, "tvai_roles", ()) for part in parts):
            return False
        model.tvai_roles = (*getattr(model, "tvai_roles", ()), role)
        return True

    if getattr(model.config, "tvai_mca", None) is not None:
        store_settings(model.config, settings_of(model.config))  # which checks them
    if decoder and is_first("decoder"):
        model.register_forward_pre_hook(forward.before_decoder, with_kwargs=True)
        model.register_forward_hook(forward.after_decoder, with_kwargs=True)
    if known and is_first("reader"):
        if model.can_generate():
            stock = model.forward
            _bind(model, {"forward": forward.hooked_forward})
            functools.update_wrapper(model.forward, stock)
        else:
            model.register_forward_pre_hook(forward.before_model, with_kwargs=True)
    if model.can_generate() and is_first("generator"):
        model.register_forward_hook(generate.after_model, with_kwargs=True)
        _bind(model, _GENERATOR_METHODS)


def _bind(model: Any, methods: dict[str, Any]) -> None:
    """Bound with `functools.partial`, the methods survive pickling and copying."""
    for name, function in (methods | {REPLICATE: _replicate}).items():
        setattr(model, name, functools.partial(function, model))


def _replicate(model: Any) -> Any:
    """`nn.DataParallel` copies a model's attributes, whose methods would run the original."""
    replica = getattr(type(model), REPLICATE)(model)
    for name, method in vars(model).items():
        if isinstance(method, functools.partial) and method.args == (model,):
            vars(replica)[name] = functools.partial(method.func, replica, **method.keywords)
            vars(vars(replica)[name]).update(vars(method))
    return replica
