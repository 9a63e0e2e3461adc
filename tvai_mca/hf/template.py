"""Finding the first user turn in a prompt, from the chat template saved with the model."""

import functools
import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_QUESTION, _ANSWER = "\ue000", "\ue001"  # private-use characters, which no template holds
_LOCATION = ("cache_dir", "subfolder", "revision")
_locations: dict[str, tuple[tuple[str, Any], ...]] = {}

# The ways to tokenise what opens a user turn, such as "USER:". They depend on what comes before.
Markers = list[list[int]]


def note_location(name: str, options: Mapping[str, Any]) -> None:
    """Remember the options of `from_pretrained` that also say where the processor is."""
    _locations[name] = tuple((key, options[key]) for key in _LOCATION if options.get(key))


def user_markers(config: Any) -> Markers:
    """The model's markers. They are kept in its config, for a copy saved without the processor."""
    name = config.name_or_path
    found = _load(name, _locations.get(name, ())) if name else []
    if found:
        config.tvai_mca_user_turn = found
    if found is None and not hasattr(config, "tvai_mca_user_turn"):
        warnings.warn(
            f"{name} has no processor here to give its chat template, so a system prompt would be "
            "boosted. Save the processor there, or configure instruction_start.",
            stacklevel=1,
        )
    return getattr(config, "tvai_mca_user_turn", [])


def find_marker(ids: Tensor, markers: Markers) -> Tensor:
    """(B, 1): the index at which a marker first starts in each row, or -1."""
    starts = torch.zeros_like(ids, dtype=torch.bool)
    for marker in markers:
        if len(marker) <= ids.shape[1]:
            hits = (ids.unfold(1, len(marker), 1) == ids.new_tensor(marker)).all(dim=2)
            starts[:, : hits.shape[1]] |= hits
    return starts.int().argmax(dim=1, keepdim=True).where(starts.any(dim=1, keepdim=True), -1)


@functools.cache
def _load(name: str, location: tuple[tuple[str, Any], ...]) -> Markers | None:
    from transformers import AutoProcessor
    from transformers.utils import cached_file

    try:
        config_file = cached_file(name, "config.json", **dict(location), local_files_only=True)
        processor = AutoProcessor.from_pretrained(Path(config_file).parent, trust_remote_code=False)
    except (OSError, ValueError, ImportError, TypeError):
        return None
    return markers_of(processor)


def markers_of(processor: Any) -> Markers:
    """The tokens of what the template writes between a finished exchange and the next question."""
    from jinja2 import TemplateError

    if not getattr(processor, "chat_template", None):
        return []
    tokenizer = getattr(processor, "tokenizer", processor)

    def render(*texts: str) -> str:
        messages = [
            {
                "role": ("user", "assistant")[turn % 2],
                "content": text if tokenizer is processor else [{"type": "text", "text": text}],
            }
            for turn, text in enumerate(texts)
        ]
        return processor.apply_chat_template(messages, tokenize=False).rpartition(_ANSWER)[2]

    try:
        turn_end, between = render(_QUESTION, _ANSWER), render(_QUESTION, _ANSWER, _QUESTION)
    except TemplateError:  # a template for one turn only
        return []
    opening = between.partition(_QUESTION)[0].removeprefix(turn_end.rstrip()).lstrip()
    marker, found = opening.rstrip(), set()
    befores = ("", " ", "x. ", "x.\n", "x.", turn_end)
    for before, after in itertools.product(befores, (opening[len(marker) :] + "x", "")):
        text = tokenizer(
            before + marker + after, add_special_tokens=False, return_offsets_mapping=True
        )
        spans = zip(text["input_ids"], text["offset_mapping"], strict=True)
        found.add(tuple(i for i, (a, b) in spans if b > len(before) and a < len(before + marker)))
    return sorted(list(ids) for ids in found if ids and marker)
