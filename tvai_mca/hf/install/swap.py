"""Registering our name with transformers, and following models as they are built or switched."""

from types import ModuleType
from typing import Any

from transformers import PreTrainedConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

from tvai_mca.hf.compat import FROM_CONFIG, implementation, set_implementation, submodels
from tvai_mca.hf.config import NAME, settings_of
from tvai_mca.hf.install import adapters, marks, sharing, tables
from tvai_mca.hf.install.setup import set_up, spare_towers
from tvai_mca.hf.install.wrap import Stock, wrap
from tvai_mca.hf.models.decoders import check_class, check_vouched_for, our_decoders, unsupported
from tvai_mca.hf.models.template import image_marks_of, note_location, template_of
from tvai_mca.hf.runtime.passes import attention


def install(modeling_utils: ModuleType) -> None:
    """No mask function is registered: transformers then builds no mask, and we need none."""
    modeling_utils.AttentionInterface.register(NAME, attention)
    marks.install()
    tables.install()
    wrappers: dict[str, Stock] = {
        FROM_CONFIG: _from_config,
        "__init__": _init,
        "post_init": _post_init,
        "__setstate__": _set_state,
        "from_pretrained": _from_pretrained,
        "set_attn_implementation": _set_attention,
        "save_pretrained": _save_pretrained,
        "load_adapter": adapters.check_load,
    }
    for name, wrapper in wrappers.items():
        wrap(modeling_utils.PreTrainedModel, name, wrapper)
    wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _switch_for_batching)


def _from_config(stock: Stock, cls: Any, /, config: Any, **kwargs: Any) -> Any:
    sharing.release(config, kwargs.get("attn_implementation"))
    return stock(cls, config, **kwargs)


def _init(stock: Stock, model: Any, /, config: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(config, PreTrainedConfig):
        sharing.release(config)
        marks.default_to_ours(config)
        if implementation(config) == NAME:
            check_class(model, config)
            spare_towers(config)
    stock(model, config, *args, **kwargs)


def _post_init(stock: Stock, model: Any) -> None:
    stock(model)
    set_up(model)
    sharing.note_model(model)
    if sum(part.config is model.config for part in submodels(model)) == 1:  # say it once
        marks.note_unused_settings(model.config)


def _set_state(stock: Stock, model: Any, state: Any) -> None:
    """A model is copied or unpickled."""
    stock(model, state)
    sharing.note_model(model)


def _from_pretrained(stock: Stock, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    loaded = stock(cls, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    note_location(model.name_or_path, kwargs)
    for decoder in our_decoders(model):
        check_vouched_for(decoder)
    return loaded


def _set_attention(
    stock: Stock, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    whole = sharing.whole_of(model)
    sharing.release(model.config, attn_implementation, keeper=whole)
    parts = submodels(whole)
    previous = [implementation(part.config) for part in parts]
    stock(model, attn_implementation, *args, **kwargs)
    try:
        for part in reversed(parts):  # inner ones first, as at construction
            if implementation(part.config) == NAME:
                check_class(part, part.config)
            set_up(part)
        decoders = our_decoders(model)
        if attn_implementation == NAME and model.can_generate() and not decoders:
            raise unsupported(model.config, "transformers cannot change its attention")
        for decoder in decoders:
            check_vouched_for(decoder)
    except ValueError:
        for part, name in zip(parts, previous, strict=True):
            set_implementation(part.config, name)
            vars(part).pop("tvai_passed_over", None)
        raise
    adapters.note_owner(whole)


def _save_pretrained(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    for config in (decoder.tvai_config for decoder in our_decoders(model)):
        settings = settings_of(config)
        if settings.instruction_start is None:
            template_of(config)
        if settings.against == "no_image":
            image_marks_of(config)
    adapters.note_owner(model)
    return stock(model, *args, **kwargs)


def _switch_for_batching(stock: Stock, manager: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if implementation(model.config.get_text_config()) == NAME:
        raise ValueError(f"continuous batching would replace {NAME}; use model.generate")
    return stock(manager, model, *args, **kwargs)
