"""Refusing a keyword that nothing reads, which transformers would pass down and drop."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from transformers.utils import TransformersKwargs

from tvai_mca.hf.settings import NAME

# What decorators and losses read, and what processors and trainers send to any model.
_COMMON = TransformersKwargs.__optional_keys__ | {
    *("return_dict", "debug_io", "debug_io_dir", "prune_layers"),
    *("labels", "shift_labels", "ignore_index", "logits_to_keep"),
    *("token_type_ids", "mm_token_type_ids", "cache_position"),
    *("skip_logits", "return_token_accuracy", "use_token_scaling", "seq_lengths"),
}


def check_keywords(given: Mapping[str, Any], decoder: Any, model: Any) -> None:
    """`given` has reached the decoder of `model`. It needs some module to name each keyword."""
    unread = {name for name, value in given.items() if value is not None} - _COMMON
    for cls in (type(part) for root in (decoder, model) for part in root.modules()):
        if not unread:
            return
        unread -= _parameters(cls)
    if unread:
        raise unknown_keywords(*sorted(unread))


def unknown_keywords(*names: str) -> ValueError:
    return ValueError(
        f"neither the model nor {NAME} takes the keyword {', '.join(names)}. "
        "Settings are changed with tvai_mca.configure."
    )


@functools.cache
def _parameters(cls: Any) -> frozenset[str]:
    return frozenset(inspect.signature(cls.forward).parameters)
