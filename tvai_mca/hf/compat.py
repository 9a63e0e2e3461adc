"""What differs between transformers releases, and the private parts of it that we call."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.modeling_outputs import BaseModelOutputWithPast

# The cache's name as a keyword and as an output. Where it is "cache", the old keyword still works.
_OLD_CACHE = "past_key_values"
CACHE = "cache" if "cache" in inspect.signature(BaseModelOutputWithPast).parameters else _OLD_CACHE
# The methods in which `generate` refuses unknown keywords, and lists its logits processors.
CHECK_KEYWORDS, GET_PROCESSORS = "_validate_model_kwargs", "_get_logits_processor"
# The class method behind `from_config`.
FROM_CONFIG = "_from_config"


def pop_cache(keywords: dict[str, Any]) -> Any:
    new, old = keywords.pop("cache", None), keywords.pop(_OLD_CACHE, None)
    return old if new is None else new


def option(keywords: Mapping[str, Any], config: Any, name: str) -> Any:
    """A keyword of `forward`, or the config's value for it."""
    return getattr(config, name, None) if keywords.get(name) is None else keywords[name]


def implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_implementation(config: Any, name: str | None) -> None:
    """Set one config's attention, and not that of its sub-configs."""
    config._attn_implementation_internal = name


def reset_implementation(config: Any) -> None:
    """Name no attention in a config and in its sub-configs, so that each gets its default."""
    config._attn_implementation = None


def submodels(model: Any) -> list[Any]:
    """The parts that are models of transformers', outer ones first."""
    return [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]


def resolved_generation_config(model: Any, keywords: dict[str, Any]) -> Any:
    """The config that `generate` will use, after its keywords and the model's defaults."""
    return model._prepare_generation_config(**{"generation_config": None} | keywords)[0]


def stock_config_class(model: Any) -> Any:
    """The config class of the transformers model that this one is or extends, if there is one."""
    for cls in type(model).__mro__:
        if cls.__module__.startswith("transformers.models.") and "forward" in vars(cls):
            declared = getattr(cls, "config_class", None)
            # Some decoders declare the config of the whole model.
            text = getattr(declared, "sub_configs", {}).get("text_config")
            return text if type(vars(model).get("config")) is text else declared
    return None
