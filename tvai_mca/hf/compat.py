"""What differs between transformers releases, and the private parts of it that we call."""

import inspect
from typing import Any

import transformers
from transformers.modeling_outputs import BaseModelOutputWithPast

# The cache's name as a keyword and as an output. Where it is "cache", the old keyword still works.
_OLD_CACHE = "past_key_values"
CACHE = "cache" if "cache" in inspect.signature(BaseModelOutputWithPast).parameters else _OLD_CACHE
# The method in which `generate` lists its logits processors.
GET_PROCESSORS = "_get_logits_processor"
# The class method behind `from_config`, and the method by which `nn.DataParallel` copies a module.
FROM_CONFIG, REPLICATE = "_from_config", "_replicate_for_data_parallel"


def pop_cache(keywords: dict[str, Any]) -> Any:
    new, old = keywords.pop("cache", None), keywords.pop(_OLD_CACHE, None)
    return old if new is None else new


def implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_implementation(config: Any, name: str | None) -> None:
    """Set one config's attention, and not that of its sub-configs."""
    config._attn_implementation_internal = name


def submodels(model: Any) -> list[Any]:
    """The parts that are models of transformers', outer ones first."""
    return [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]


def resolved_generation_config(model: Any, given: Any, keywords: dict[str, Any]) -> Any:
    """The config that `generate` will use, after its keywords and the model's defaults."""
    return model._prepare_generation_config(given, **keywords)[0]
