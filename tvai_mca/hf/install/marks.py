"""The marks that keep a checkpoint trained with MCA from running as plain attention.

Without this package, transformers refuses a marked name in an error that quotes it, which is our
one way to tell the user what to do. A loader can override the name of the attention, so the type of
RoPE is marked too. Marks exist only in what a config writes: reading takes them off.
"""

import logging
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from tvai_mca.hf.compat import implementation, set_implementation
from tvai_mca.hf.config import NAME, has_mca
from tvai_mca.hf.install.wrap import Stock, wrap

MCA_NOTICE = " (trained with MCA: import tvai_mca before loading)"
_log = logging.getLogger("tvai_mca")


def install() -> None:
    wrap(PreTrainedConfig, "to_dict", _write)
    wrap(PreTrainedConfig, "__post_init__", _read)


def default_to_ours(config: Any) -> None:
    """Give an MCA model our attention, where the loader names none."""
    if has_mca(config):
        for own in (config, config.get_text_config()):
            set_implementation(own, implementation(own) or NAME)


def note_unused_settings(config: Any) -> None:
    if "tvai_mca" in vars(config) and implementation(config.get_text_config()) != NAME:
        _log.warning(
            "This model has TVAI settings but runs without them. "
            f'To turn them on, load it with attn_implementation="{NAME}".'
        )


def _write(stock: Stock, config: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    fields = stock(config, *args, **kwargs)
    if not has_mca(config):
        return fields
    marked = _with_rope_types(fields, lambda name: _unmarked(name) + MCA_NOTICE)
    return marked | {"attn_implementation": NAME + MCA_NOTICE}


def _read(stock: Stock, config: Any, /, **fields: Any) -> None:
    if fields.get("attn_implementation") == NAME + MCA_NOTICE:
        fields["attn_implementation"] = NAME
    for place in (vars(config), fields):
        for key, value in place.items():
            if key.startswith("rope_") and MCA_NOTICE in str(value):
                place[key] = _with_rope_types(value, _unmarked)
    stock(config, **fields)


def _unmarked(name: str) -> str:
    return name.removesuffix(MCA_NOTICE)


def _with_rope_types(fields: Any, change: Callable[[str], str]) -> Any:
    """A copy with every `rope_type` changed, in sub-configs and for each kind of layer."""
    if not isinstance(fields, dict):
        return fields
    changed = {key: _with_rope_types(value, change) for key, value in fields.items()}
    if "rope_type" in fields and "model_type" not in fields:  # RoPE's parameters, not a config
        changed["rope_type"] = change(fields["rope_type"])
    return changed
