"""Pictures that are encoded and prefilled once, and then asked any number of things."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca.eval.assistant import PROBE, Assistant
from tvai_mca.eval.pictures import load_picture
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models.decoders import our_decoders
from tvai_mca.hf.runtime.cache import copy_of
from tvai_mca.method.settings import Settings

_OWN_CACHE = {"cache_implementation": None}  # whatever kind the checkpoint asks for


class Ask(NamedTuple):
    """A prompt about the picture at this place in a scene."""

    entry: int
    prompt: str


class Scene:
    """No boost changes the tokens up to a picture's end, and no question does. So their keys and
    values serve every prompt and every setting with these `positions`.

    Where the question does change them, as in PaliGemma and InstructBLIP, each call starts afresh.
    """

    def __init__(self, assistant: Assistant, paths: Sequence[Path], positions: str) -> None:
        self.assistant, self.paths = assistant, paths
        self._cache, self._head = None, dict[str, Tensor]()
        if (rest := assistant.after_picture(PROBE)) is None:
            return
        inputs = assistant.encode([load_picture(path) for path in paths], [PROBE] * len(paths))
        ids = inputs["input_ids"]
        if any(row != rest for row in ids[:, -len(rest) :].tolist()):
            return
        head = {name: x[:, : -len(rest)] for name, x in _per_token(inputs).items()}

        def note(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            self._head["position_ids"] = kwargs["position_ids"]

        with our_decoders(assistant.model)[0].register_forward_pre_hook(note, with_kwargs=True):
            off = {"preset": "off", "positions": positions}
            self._cache = assistant.generate(inputs | head, 1, tvai=off, **_OWN_CACHE)[CACHE]
        self._head |= {name: head[name] for name in ("input_ids", "attention_mask")}

    def answers(
        self, asks: Sequence[Ask], settings: Settings, new_tokens: int, **options: Any
    ) -> list[list[int]]:
        """Each answer's tokens, the end token included. `options` go to `generate`."""

        def length(index: int) -> int:
            return len(self.assistant.after_picture(asks[index].prompt) or ())

        found: dict[int, list[int]] = {}
        # Prompts of one length need no padding between the picture and the question.
        for _, same in itertools.groupby(sorted(range(len(asks)), key=length), length):
            while batch := list(itertools.islice(same, len(self.paths))):
                inputs, _ = self._inputs([asks[index] for index in batch], [[]] * len(batch))
                output = self.assistant.generate(
                    inputs, new_tokens, tvai=vars(settings), **_OWN_CACHE, **options
                )
                found |= zip(
                    batch, map(self.assistant.until_end, output.sequences.tolist()), strict=True
                )
        return [found[index] for index in range(len(asks))]

    def logits(
        self, asks: Sequence[Ask], answers: Sequence[list[int]], settings: Settings
    ) -> list[Tensor]:
        """For each answer, the (tokens, vocabulary) logits from which its tokens are chosen."""
        inputs, last = self._inputs(asks, [answer[:-1] for answer in answers])
        length, cached = inputs["input_ids"].shape[1], 0
        if CACHE in inputs:
            cached = inputs[CACHE].get_seq_length()
            inputs |= {name: inputs[name][..., cached:] for name in ("input_ids", "position_ids")}
        logits = self.assistant.model(
            **inputs,
            boost_from=torch.tensor(last),
            tvai=vars(settings),
            use_cache=bool(cached),
            # As indices: after a slice, frozen output weights are copied for each row.
            logits_to_keep=torch.arange(min(last), length) - cached,
        ).logits
        starts = (first - length + logits.shape[1] for first in last)
        rows = zip(logits, starts, answers, strict=True)
        return [row[start : start + len(answer)] for row, start, answer in rows]

    def _inputs(
        self, asks: Sequence[Ask], answers: Sequence[list[int]]
    ) -> tuple[dict[str, Any], list[int]]:
        """Prompts that go on with these tokens, and the index of each prompt's last."""
        rests = [self.assistant.after_picture(ask.prompt) or [] for ask in asks]
        if self._cache is not None and all(rests):
            entries = torch.tensor([ask.entry for ask in asks], device=self.assistant.model.device)
            head = {name: x[..., entries, :] for name, x in self._head.items()}
            head[CACHE] = copy_of(self._cache, entries)
        else:
            pictures = [load_picture(self.paths[ask.entry]) for ask in asks]
            head = self.assistant.encode(pictures, [ask.prompt for ask in asks])
            rests = [[]] * len(asks)
        last = [head["input_ids"].shape[1] + len(rest) - 1 for rest in rests]
        tails = [rest + answer for rest, answer in zip(rests, answers, strict=True)]
        return _extended(head, tails, self.assistant.processor.tokenizer.pad_token_id), last


def _per_token(inputs: dict[str, Any]) -> dict[str, Tensor]:
    names = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {name: x for name, x in inputs.items() if name in (*names, "moe_mm_token_type_ids")}


def _extended(head: dict[str, Any], tails: Sequence[list[int]], padding: int) -> dict[str, Any]:
    """Append text tokens to each row, with padding on the right."""
    count = max(map(len, tails))
    new = {
        "input_ids": [tail + [padding] * (count - len(tail)) for tail in tails],
        "attention_mask": [[n < len(tail) for n in range(count)] for tail in tails],
    }
    inputs = dict(head)
    for name, x in _per_token(head).items():
        more = x.new_tensor(new[name]) if name in new else x.new_zeros(len(x), count)
        inputs[name] = torch.cat([x, more], dim=1)
    if (ids := head.get("position_ids")) is not None:
        more = ids[..., -1:] + torch.arange(1, count + 1, device=ids.device)
        inputs["position_ids"] = torch.cat([ids, more], dim=-1)
    return inputs
