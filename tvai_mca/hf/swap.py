"""Registering our name with transformers, and setting up the models that ask for it."""

import functools
import warnings
from types import ModuleType
from typing import Any

from tvai_mca.hf import forward, generate
from tvai_mca.hf.compat import GET_PROCESSORS, implementation, set_implementation
from tvai_mca.hf.families import FAMILIES
from tvai_mca.hf.settings import NAME, SAVED_NAME, settings_of, store_settings
from tvai_mca.hf.step import attention
from tvai_mca.hf.template import note_location, user_markers

_LAYER_TYPES = {"full_attention", "sliding_attention"}


def install(modeling_utils: ModuleType) -> None:
    """No mask function is registered: transformers then builds no mask, and we need none."""
    for name in (NAME, SAVED_NAME):
        modeling_utils.AttentionInterface.register(name, attention)
    base = modeling_utils.PreTrainedModel
    stock_init, stock_set = base.post_init, base.set_attn_implementation
    stock_load, stock_save = base.from_pretrained.__func__, base.save_pretrained

    @functools.wraps(stock_init)
    def post_init(model: Any) -> None:
        stock_init(model)
        _set_up(model)
        if _loses_mca(model):
            raise ValueError(
                "this checkpoint was saved with MCA positions, which other attention would ignore. "
                f'Load it with attn_implementation="{NAME}", or leave that argument out.'
            )

    @functools.wraps(stock_set)
    def set_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> None:
        parts = [part for part in model.modules() if isinstance(part, base)]
        previous = [implementation(part.config) for part in parts]
        stock_set(model, *args, **kwargs)
        try:
            for part in reversed(parts):  # inner ones first, as at construction
                _set_up(part)
        except ValueError:
            for part, name in zip(parts, previous, strict=True):
                set_implementation(part.config, name)
            raise
        if _loses_mca(model):
            warnings.warn(f"MCA is configured, but only {NAME} applies it", stacklevel=2)

    @functools.wraps(stock_load)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = stock_load(cls, *args, **kwargs)
        note_location((loaded[0] if isinstance(loaded, tuple) else loaded).name_or_path, kwargs)
        return loaded

    @functools.wraps(stock_save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(model, "tvai_roles") and settings_of(model.config).instruction_start is None:
            user_markers(model.config)
        return stock_save(model, *args, **kwargs)

    base.post_init, base.set_attn_implementation = post_init, set_attn_implementation
    base.from_pretrained, base.save_pretrained = classmethod(from_pretrained), save_pretrained


def _set_up(model: Any) -> None:
    """Set up one model whose parts are set up already. Doing it again changes nothing."""
    config = model.config
    if implementation(config) == SAVED_NAME:
        set_implementation(config, NAME)
    parts = list(model.modules())
    decoders = [part for part in parts if _is_decoder(part)]
    # Some checkpoints give their tower the model type of the whole.
    known = config.model_type in FAMILIES and bool(decoders or config.sub_configs)
    for decoder in decoders:
        if known or not hasattr(decoder, "tvai_config"):
            decoder.tvai_config = config if known else decoder.config
    ours = [decoder for decoder in decoders if implementation(decoder.config) == NAME]
    passed_over = [part for part in parts if getattr(part, "tvai_passed_over", False)]
    modalities = model.input_modalities
    multimodal = bool(config.sub_configs) or "image" in modalities or "video" in modalities

    if known and any(part.config is config.get_text_config() for part in passed_over):
        text_type = config.get_text_config().model_type
        _refuse(passed_over, f"{config.model_type} with a {text_type} language model")
    asked = bool(passed_over) or implementation(config) == NAME
    if multimodal and not known and (ours or (asked and model.can_generate())):
        _refuse(passed_over, f"{config.model_type} models")
    if ours:
        _hook(model, parts, ours[0], known)
    elif implementation(config) == NAME and not known:
        # A vision tower, or a model with nothing to boost: it keeps transformers' own attention.
        stock = model.get_correct_attn_implementation(None, is_init_check=True)
        for own in (config, *(getattr(config, name) for name in config.sub_configs)):
            if own is not None and implementation(own) in (NAME, SAVED_NAME):
                set_implementation(own, stock)
        model.tvai_passed_over = True


def _refuse(passed_over: list[Any], what: str) -> None:
    for part in passed_over:
        del part.tvai_passed_over
    raise ValueError(
        f"{NAME} does not support {what}. It supports {', '.join(FAMILIES)}, "
        "and families added with tvai_mca.register_family."
    )


def _is_decoder(module: Any) -> bool:
    """Whether this is a Llama-style stack of attention layers under RoPE."""
    if not all(
        hasattr(module, name) for name in ("embed_tokens", "rotary_emb", "layers", "config")
    ):
        return False
    return set(getattr(module.config, "layer_types", None) or ()) <= _LAYER_TYPES and all(
        hasattr(getattr(layer, "self_attn", None), "layer_idx") for layer in module.layers
    )


def _hook(model: Any, parts: list[Any], decoder: Any, known: bool) -> None:
    """Bound with `functools.partial`, the additions survive pickling and copying."""

    def is_first(role: str) -> bool:
        if any(role in getattr(part, "tvai_roles", ()) for part in parts):
            return False
        model.tvai_roles = (*getattr(model, "tvai_roles", ()), role)
        return True

    if getattr(model.config, "tvai_mca", None) is not None:
        store_settings(model.config, settings_of(model.config))  # checks them, and marks MCA again
    if model is decoder and is_first("decoder"):
        model.register_forward_pre_hook(forward.before_decoder, with_kwargs=True)
        model.register_forward_hook(forward.after_decoder, with_kwargs=True)
    if known and is_first("reader"):
        if model.can_generate():
            hooked = functools.partial(forward.hooked_forward, model)
            model.forward = functools.update_wrapper(hooked, model.forward)
        else:
            model.register_forward_pre_hook(forward.before_model, with_kwargs=True)
    if model.can_generate() and is_first("generator"):
        model.register_forward_hook(generate.after_model, with_kwargs=True)
        for function in (generate.generate, generate.prepare_inputs_for_generation):
            setattr(model, function.__name__, functools.partial(function, model, decoder))
        setattr(model, GET_PROCESSORS, functools.partial(generate.get_logits_processor, model))
        model.__call__ = functools.partial(generate.call, model)


def _loses_mca(model: Any) -> bool:
    if getattr(model.config, "tvai_mca", None) is None:
        return False
    return implementation(model.config.get_text_config()) != NAME and settings_of(model.config).mca
