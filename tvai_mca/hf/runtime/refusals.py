"""Calls that we cannot compute rightly, and the errors that say why."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.utils import TransformersKwargs

from tvai_mca.hf.compat import option
from tvai_mca.hf.config import NAME
from tvai_mca.hf.models.anatomy import anatomy_of
from tvai_mca.hf.models.families import Blocks
from tvai_mca.hf.runtime.history import History
from tvai_mca.hf.runtime.observer import observer_of
from tvai_mca.hf.runtime.request import Request
from tvai_mca.method.tokens import Tokens

# What decorators and losses read, and what processors and trainers send to any model.
_COMMON = TransformersKwargs.__optional_keys__ | {
    *("return_dict", "debug_io", "debug_io_dir", "prune_layers", "return_shared_kv_states"),
    *("labels", "shift_labels", "ignore_index", "logits_to_keep"),
    *("token_type_ids", "mm_token_type_ids", "cache_position"),
    *("skip_logits", "return_token_accuracy", "use_token_scaling", "seq_lengths"),
}


def check_inputs(given: Mapping[str, Any], decoder: Any, model: Any, blocks: Blocks | None) -> None:
    """`given` has reached the decoder of `model`."""
    config = decoder.config
    if option(given, config, "output_attentions"):
        raise ValueError(f"{NAME} never forms attention weights; use tvai_mca.lens for their sums")
    attention = next(layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn"))
    causal = given.get("is_causal", getattr(attention, "is_causal", True))
    if (causal is False and blocks is None) or not getattr(config, "is_causal", True):
        raise ValueError(f"{NAME} needs a causal decoder, and this {config.model_type} is not")
    if (given.get("input_ids") is None) == (given.get("inputs_embeds") is None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    # transformers would pass a keyword that no module names down to the attention, and drop it.
    unread = {name for name, value in given.items() if value is not None} - _COMMON
    classes: Iterator[Any] = (type(part) for root in (decoder, model) for part in root.modules())
    while unread:
        if (cls := next(classes, None)) is None:
            raise ValueError(
                f"neither the model nor {NAME} takes the keyword {', '.join(sorted(unread))}. "
                "Settings go in tvai={...}, or through tvai_mca.configure."
            )
        unread -= _parameters(cls)


def check_tokens(
    history: History, request: Request, decoder: Any, first: int, past: int, blocks: Blocks | None
) -> None:
    """The pass runs the tokens from `first` on, and those from `past` on are new."""
    tokens, inputs = history.tokens, request.inputs
    # Only token ids outside training are surely text, which MCA leaves as it is.
    if (
        request.settings.mca
        and not history.active
        and (decoder.training or inputs.get("input_ids") is None)
    ):
        raise ValueError(
            "MCA is configured, but no image_mask says which tokens are image; for text alone, "
            "pass one that is all False. Trainer keeps it only with remove_unused_columns=False."
        )
    if first and tokens.block[:, first - 1 : past + 1].all(dim=1).any():
        raise ValueError(  # cached tokens cannot look ahead
            f"the cache ends inside a bidirectional block, at token {past}. "
            "Pass the block whole, and give prefill_chunk_size a value that does not split it."
        )
    if blocks is not None and blocks.prefix and tokens.by_sample(_block_after_text).any():
        raise ValueError(f"{blocks.keyword} must mark the leading prefix only")
    if (start := request.boost_from) is not None:
        if tokens.packed:
            raise ValueError("boost_from takes one sample in each row, and these rows are packed")
        if start.min() < first or start.max() >= tokens.length:
            raise ValueError(
                f"boost_from must lie among the tokens that this call runs, {first} to "
                f"{tokens.length - 1}; got {start.flatten().tolist()}"
            )


def check_contrast(decoder: Any, request: Request, tokens: Tokens, past: int) -> None:
    """The pass ends a prompt of `generate`, of which the cache holds `past` tokens."""
    _refuse_activated_lora(decoder)
    assert request.generating is not None
    if (against := request.settings.against) == "plain":
        return
    if past:
        why = (
            "reads its own prompt from the start, so it takes no filled cache and no prefill chunks"
        )
    elif observer_of(decoder.tvai_config) is not None:
        why = "cannot run under the lens; record with gamma=1"
    elif against == "no_image" and anatomy_of(decoder).reads_length:
        why = "moves the text, and this model scales its attention by a token's index in the batch"
    elif against == "noisy_image" and request.generating.noisy is None and tokens.image.any():
        why = "adds noise to pixel_values, so it takes no images that are already encoded"
    else:
        return
    raise ValueError(f'contrast with against="{against}" {why}')


def _refuse_activated_lora(decoder: Any) -> None:
    """It adapts the last so many rows of each entry, and contrast adds rows or entries."""
    for part in decoder.modules() if "peft" in sys.modules else ():
        for name, variant in vars(part).get("lora_variant", {}).items():
            is_on = name in part.active_adapters and not part.disable_adapters
            if is_on and type(variant).__name__.startswith("ALora"):
                raise ValueError(
                    f"{NAME} cannot contrast under an activated LoRA (alora_invocation_tokens); "
                    "configure gamma=1"
                )


def _block_after_text(tokens: Tokens) -> Tensor:
    return tokens.block & tokens.real & ((tokens.real & ~tokens.block).cumsum(dim=1) > 0)


@functools.cache
def _parameters(cls: Any) -> frozenset[str]:
    return frozenset(inspect.signature(cls.forward).parameters)
