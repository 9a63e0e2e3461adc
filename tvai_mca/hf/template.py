"""Finding the first user turn in a prompt, from the chat template saved with the model."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

_QUESTION, _ANSWER = "\ue000", "\ue001"  # private-use characters, which no template holds


class UserMarker(NamedTuple):
    """The text that opens a user turn, such as "USER:"."""

    text: str
    tokenizer: Any

    def find(self, ids: Sequence[int]) -> int | None:
        """The index of the token in which the marker first starts.

        The search runs on decoded text, because a marker's tokens depend on what comes before it.
        """

        def seen(first: int, last: int) -> bool:
            return self.text in self.tokenizer.decode(ids[first:last])

        if not seen(0, len(ids)):
            return None
        end = bisect.bisect_left(range(len(ids) + 1), True, key=lambda last: seen(0, last))
        return next(first for first in reversed(range(end)) if seen(first, end))


def user_marker(config: Any) -> UserMarker | None:
    """The model's marker, if its processor is on this machine and has a chat template."""
    name = config.name_or_path
    return _load(name, getattr(config, "_commit_hash", None)) if name else None


@functools.cache
def _load(name: str, revision: str | None) -> UserMarker | None:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(
            name, revision=revision, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):  # only the weights were saved
        return None
    return marker_of(processor)


def marker_of(processor: Any) -> UserMarker | None:
    """What the template writes between a finished exchange and the next question."""
    from jinja2 import TemplateError

    if not getattr(processor, "chat_template", None):
        return None
    tokenizer = getattr(processor, "tokenizer", processor)

    def render(*texts: str) -> str:
        messages = [
            {
                "role": ("user", "assistant")[turn % 2],
                "content": text if tokenizer is processor else [{"type": "text", "text": text}],
            }
            for turn, text in enumerate(texts)
        ]
        rendered = processor.apply_chat_template(messages, tokenize=False)
        return rendered.rpartition(_ANSWER)[2]

    try:
        turn_end, between = render(_QUESTION, _ANSWER), render(_QUESTION, _ANSWER, _QUESTION)
    except TemplateError:  # a template for one turn only
        return None
    text = between.partition(_QUESTION)[0].removeprefix(turn_end.rstrip()).strip()
    return UserMarker(text, tokenizer) if text else None
