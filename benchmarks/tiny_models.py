"""Tiny random-weight models of every family, and batches for them. The tests use them too."""

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor

from tvai_mca.benchmarks.tiny_configs import (
    ALL_FAMILIES,
    CLOSE,
    DEPTH,
    IMAGE,
    OLDER_NAMES,
    OPEN,
    PAD,
    REDRAWN,
    SMALL_TEXT,
    SMALL_TOWER,
    VIDEO,
    Fields,
    text_fields,
)

__all__ = [
    "CLOSE",
    "DEPTH",
    "DEVICE",
    "FAMILIES",
    "GRID_FAMILIES",
    "IMAGE",
    "OPEN",
    "PAD",
    "VIDEO",
    "make_batch",
    "make_config",
    "make_model",
    "padded_batch",
]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_INSTALLED = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = {name: family for name, family in ALL_FAMILIES.items() if name in _INSTALLED}
GRID_FAMILIES = [name for name, family in FAMILIES.items() if isinstance(family.image, list)]


def make_config(family: str, **text: Any) -> Any:
    if family not in ALL_FAMILIES:
        return transformers.AutoConfig.for_model(family, **text_fields(**text))
    fields = copy.deepcopy(ALL_FAMILIES[family].fields)
    fields.get("text_config", fields).update(text)
    _shrink_parts(transformers.CONFIG_MAPPING[family], fields)
    config = transformers.AutoConfig.for_model(family, **fields)
    if hasattr(config, "image_token_id"):
        config.image_token_id = IMAGE
    return config


def _shrink_parts(config_class: Any, fields: Fields) -> None:
    """Give each sub-config those small fields that its class declares."""
    for name, part_class in config_class.sub_configs.items():
        if name not in fields:
            continue
        part = fields[name]
        if "model_type" in part:
            part_class = transformers.CONFIG_MAPPING[part["model_type"]]
        elif not hasattr(part_class, "__dataclass_fields__"):  # an Auto class: take the default
            part_class = type(getattr(config_class(), name))
        small = SMALL_TEXT if name == "text_config" else SMALL_TOWER
        declared = part_class.__dataclass_fields__
        fields[name] = {key: copy.copy(small[key]) for key in small if key in declared} | part
        _shrink_parts(part_class, fields[name])


def make_model(family: str, implementation: Any = "eager", **text: Any) -> Any:
    """The same weights every time. A name outside FAMILIES gives a language model alone."""
    auto = transformers.AutoModelForImageTextToText
    auto = auto if family in ALL_FAMILIES else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(make_config(family, **text), attn_implementation=implementation)
    with torch.no_grad():
        if family in REDRAWN:
            _redraw(model)
        for name, parameter in model.named_parameters():
            if name.endswith(("query_tokens", "mm_input_projection_weight")):  # they start at zero
                parameter.normal_()
    model.generation_config.pad_token_id = PAD
    return model.eval().to(DEVICE)


def _redraw(model: Any) -> None:
    """Leave no path dead: matrices are drawn anew, and gates, biases and norms are moved."""
    for parameter in model.parameters():
        if parameter.dim() > 1 and (parameter != 1).any():
            parameter.normal_(std=0.2)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for module in model.modules():
        # Unscaled scores would be so large that rounding shows in the logits.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.mul_(module.head_dim**-0.5)


def make_batch(family: str, *prompts: str, side: str = "left") -> dict[str, Tensor]:
    """Each prompt is a string: "I" is an image, and a digit is that many text tokens."""
    _, image, pixels, tokens, types, _ = ALL_FAMILIES[family]
    size = image if isinstance(image, int) else sum(h * (w + newline) for h, w, newline in image)
    image_ids = tokens or [IMAGE] * size
    rows, pictures = [], []
    for prompt in prompts:  # a prompt gets the same tokens and pixels in any batch
        generator = torch.Generator().manual_seed(sum(prompt.encode()))
        words = (
            p if p == "I" else torch.randint(2, IMAGE, (int(p),), generator=generator)
            for p in prompt
        )
        rows.append([t for p in words for t in (image_ids if isinstance(p, str) else p.tolist())])
        pictures.append(torch.randn(prompt.count("I"), 3, 3, 12, 12, generator=generator))
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD, padding_side=side
    )
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    if (ids == IMAGE).any():
        batch |= pixels(pictures)
        if family in OLDER_NAMES:
            forward = getattr(transformers, _INSTALLED[family]).forward
            if "pixel_values" not in inspect.signature(forward).parameters:
                batch[OLDER_NAMES[family]] = batch.pop("pixel_values")
    for name, marked in types.items():
        dtype = torch.long if name == "token_type_ids" else torch.int
        batch[name] = torch.isin(ids, ids.new_tensor(marked)).to(dtype)
    return {name: value.to(DEVICE) for name, value in batch.items()}


def padded_batch(family: str, side: str = "left") -> dict[str, Tensor]:
    """Two prompts of different lengths, one with two images if the family allows that."""
    prompts = ("I7", "I3") if ALL_FAMILIES[family].leading else ("3I2I4", "2I3")
    return make_batch(family, *prompts, side=side)
