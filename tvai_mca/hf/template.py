"""Finding the first user turn in a prompt, from the chat template saved with the model."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SYSTEM, _QUESTION, _ANSWER = "\ue002", "\ue000", "\ue001"  # private use: no template holds them
_LOCATION = ("cache_dir", "subfolder", "revision")
_locations: dict[str, dict[str, Any]] = {}

# The ways to tokenise a text such as "USER:". They depend on what comes before.
Markers = list[list[int]]


class Template(NamedTuple):
    """What opens a user turn, and what ends a system prompt that is written inside the first."""

    user_turn: Markers
    system_end: Markers


def note_location(name: str, options: Mapping[str, Any]) -> None:
    """Remember the options of `from_pretrained` that also say where the processor is."""
    where = os.path.abspath(name) if os.path.isdir(name) else name
    given = {key: options[key] for key in _LOCATION if options.get(key)}
    _locations[name] = {"path_or_repo_id": where, **given}
    _folder.cache_clear()


def template_of(config: Any) -> Template:
    """The model's markers. They are kept in its config, for a copy saved without the processor."""
    name = config.name_or_path
    found = _read(_folder(name)) if name else Template([], [])
    if found is not None and found.user_turn:
        vars(config).update({f"tvai_mca_{key}": x for key, x in found._asdict().items() if x})
    if found is None and not hasattr(config, "tvai_mca_user_turn"):
        warnings.warn(
            f"{name} has no processor here to give its chat template, so a system prompt would be "
            "boosted. Save the processor there, or configure instruction_start.",
            stacklevel=1,
        )
    return Template._make(getattr(config, f"tvai_mca_{key}", []) for key in Template._fields)


def find_marker(ids: Tensor, markers: Markers) -> Tensor:
    """(B, 1): the index at which a marker first starts in each row, or -1."""
    starts = torch.zeros_like(ids, dtype=torch.bool)
    for marker in markers:
        if len(marker) <= ids.shape[1]:
            hits = (ids.unfold(1, len(marker), 1) == ids.new_tensor(marker)).all(dim=2)
            starts[:, : hits.shape[1]] |= hits
    return starts.int().argmax(dim=1, keepdim=True).where(starts.any(dim=1, keepdim=True), -1)


@functools.cache
def _folder(name: str) -> Path | None:
    from transformers.utils import cached_file

    where = _locations.get(name, {"path_or_repo_id": name})
    try:
        return Path(cached_file(**where, filename="config.json", local_files_only=True)).parent
    except (OSError, ValueError, TypeError):
        return None


def _read(folder: Path | None) -> Template | None:
    """The processor may be saved or downloaded after the model, so look at the files each time."""
    try:
        files = [] if folder is None else list(os.scandir(folder))
        stamps = frozenset((file.name, file.stat().st_mtime_ns) for file in files if file.is_file())
    except OSError:
        return None
    return _load(folder, stamps) if stamps else None


@functools.lru_cache
def _load(folder: Path, stamps: frozenset[tuple[str, int]]) -> Template | None:
    from transformers import AutoProcessor, AutoTokenizer

    found = None
    # A tokenizer can load where the processor cannot, and can be the one that has the template.
    for auto in (AutoProcessor, AutoTokenizer):
        if auto is AutoTokenizer and not (folder / "tokenizer_config.json").exists():
            break  # it would make up an empty one
        with contextlib.suppress(OSError, ValueError, ImportError, TypeError):
            found = read_template(auto.from_pretrained(folder, trust_remote_code=False))
            if found.user_turn:
                break
    return found


def read_template(processor: Any) -> Template:
    """Find the markers by rendering short conversations."""
    turn_end = _render(processor, _QUESTION, _ANSWER).rpartition(_ANSWER)[2]
    between = _render(processor, _QUESTION, _ANSWER, _QUESTION).rpartition(_ANSWER)[2]
    opening = between.partition(_QUESTION)[0].removeprefix(turn_end.rstrip()).lstrip()
    marker = opening.rstrip()

    before, _, after = _render(processor, _SYSTEM, _QUESTION).partition(_SYSTEM)
    ending = after.partition(_QUESTION)[0] if marker in before and marker not in after else ""
    if ending.isspace() and hasattr(processor, "full_image_sequence"):
        # Gemma 3 leaves a blank line, as a user may. But it trims the user's before an image.
        ending += "".join(processor.full_image_sequence.partition(processor.boi_token)[:2])
    else:
        ending = ending.strip()
    tokenizer = getattr(processor, "tokenizer", processor)
    return Template(
        _spellings(tokenizer, marker, turn_end, opening[len(marker) :]),
        _spellings(tokenizer, ending, "", ""),
    )


def _render(processor: Any, *texts: str) -> str:
    """The conversation as a prompt, or "" if there is no template that takes it."""
    from jinja2 import TemplateError

    roles = {_SYSTEM: "system", _QUESTION: "user", _ANSWER: "assistant"}
    forms = [list(texts), [[{"type": "text", "text": text}] for text in texts]]
    if not getattr(processor, "chat_template", None):
        return ""
    for contents in reversed(forms) if hasattr(processor, "tokenizer") else forms:
        messages = [{"role": roles[t], "content": c} for t, c in zip(texts, contents, strict=True)]
        with contextlib.suppress(TemplateError, TypeError):
            if _QUESTION in (prompt := processor.apply_chat_template(messages, tokenize=False)):
                return prompt
    return ""


def _spellings(tokenizer: Any, marker: str, usually_before: str, usually_after: str) -> Markers:
    if not marker:
        return []
    found, befores = set(), ("", " ", "x. ", "x.\n", "x.", usually_before)
    for before, after in itertools.product(befores, (usually_after + "x", "")):
        text = tokenizer(
            before + marker + after, add_special_tokens=False, return_offsets_mapping=True
        )
        spans = zip(text["input_ids"], text["offset_mapping"], strict=True)
        found.add(tuple(i for i, (a, b) in spans if b > len(before) and a < len(before + marker)))
    return sorted(list(ids) for ids in found if ids)
