"""Finding where a prompt's instruction starts, from the model's chat template."""

import contextlib
import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca.method.tokens import UNKNOWN_ID, Tokens

_SYSTEM, _QUESTION, _ANSWER = "\ue002", "\ue000", "\ue001"  # private use: no template holds them
_IMAGE_MARK = re.compile(r"image|img|vision|video|tile|row_\d", re.IGNORECASE)

# The ways to tokenise a text such as "USER:". They depend on what comes before.
Markers = list[list[int]]


class Template(NamedTuple):
    """What opens a user turn, and what ends a system prompt that is written inside the first."""

    user_turn: Markers
    system_end: Markers

    def instruction_start(self, tokens: Tokens) -> Tensor:
        """(B, 1): where each row's instruction starts, counted in real tokens."""
        ids = tokens.ids.where(tokens.real, UNKNOWN_ID)
        index = find_marker(ids, self.user_turn)
        if self.system_end:
            before_images = ids.where(tokens.image.cumsum(dim=1) == 0, UNKNOWN_ID)
            index = index.maximum(find_marker(before_images, self.system_end))
        return (tokens.real.cumsum(dim=1) - 1).gather(1, index.clamp(min=0)).where(index >= 0, 1)


def find_marker(ids: Tensor, markers: Markers) -> Tensor:
    """(B, 1): the index at which a marker first starts in each row, or -1."""
    starts = torch.zeros_like(ids, dtype=torch.bool)
    for marker in markers:
        if len(marker) <= ids.shape[1]:
            hits = (ids.unfold(1, len(marker), 1) == ids.new_tensor(marker)).all(dim=2)
            starts[:, : hits.shape[1]] |= hits
    return starts.int().argmax(dim=1, keepdim=True).where(starts.any(dim=1, keepdim=True), -1)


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


def read_image_marks(processor: Any) -> list[int]:
    """The special tokens that frame an image or its tiles, such as <|vision_start|>, by name."""
    added = getattr(getattr(processor, "tokenizer", processor), "added_tokens_decoder", {})
    return [i for i, token in added.items() if token.special and _IMAGE_MARK.search(token.content)]


def _render(processor: Any, *texts: str) -> str:
    """The conversation as a prompt, or "" if there is no template that takes it."""
    from jinja2 import TemplateError

    roles = {_SYSTEM: "system", _QUESTION: "user", _ANSWER: "assistant"}
    forms: list[list[Any]] = [list(texts), [[{"type": "text", "text": text}] for text in texts]]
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
