"""Pictures that are encoded and prefilled once, and then asked any number of things."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from tvai_mca.eval.assistant import PROBE, Assistant
from tvai_mca.eval.coco import seed_of
from tvai_mca.eval.decoding import Clock, keywords
from tvai_mca.eval.engine import Answer, Ask, BadPictureError, Sampling
from tvai_mca.eval.pictures import load_picture
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models.decoders import our_decoders
from tvai_mca.hf.runtime.cache import copy_of
from tvai_mca.method.settings import Settings

_OWN_CACHE = {"cache_implementation": None}  # whatever kind the checkpoint asks for


def can_share(settings: Settings) -> bool:
    """Whether one prefill serves these settings. A branch with its own prompt needs the picture."""
    return settings.gamma == 1 or settings.against == "plain"


class Scene:
    """No boost changes the tokens up to a picture's end, and no question does. So their keys and
    values serve every prompt and every setting with these `positions`.

    Each call starts afresh if `positions` is None, and where the question does change those
    tokens, as in PaliGemma and InstructBLIP.
    """

    def __init__(
        self,
        assistant: Assistant,
        paths: Sequence[Path],
        positions: str | None,
        load: Callable[[Path], Image] = load_picture,
    ) -> None:
        self.assistant, self.paths, self._load = assistant, paths, load
        self._cache, self._head = None, dict[str, Tensor]()
        if positions is None or (rest := assistant.after_picture(PROBE)) is None:
            return
        inputs = self._encode([Ask(entry, PROBE) for entry in range(len(paths))])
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
        self, asks: Sequence[Ask], settings: Settings, sampling: Sampling, *processors: Any
    ) -> list[Answer]:
        """`processors` are logits processors for `generate`."""
        assistant, device, found = self.assistant, self.assistant.model.device, {}
        for batch in self._batches(asks, settings):
            own, clock = [asks[index] for index in batch], Clock(device)
            inputs, _ = self._inputs(own, [[]] * len(own), settings, sampling.num_beams)
            options = keywords(sampling, [ask.seed for ask in own], device, [clock, *processors])
            if settings.against == "noisy_image":  # the same pictures get the same noise
                torch.manual_seed(seed_of(*(Path(self.paths[ask.entry]).name for ask in own)))
            output = assistant.generate(
                inputs, sampling.max_new_tokens, tvai=vars(settings), **_OWN_CACHE, **options
            )
            tokens = [assistant.until_end(row) for row in output.sequences.tolist()]
            seconds = round(clock.seconds() / len(own), 6)
            for index, text, row in zip(batch, assistant.decode(tokens), tokens, strict=True):
                found[index] = Answer(text, row, seconds)
        return [found[index] for index in range(len(asks))]

    def logits(
        self, asks: Sequence[Ask], answers: Sequence[list[int]], settings: Settings
    ) -> list[Tensor]:
        """For each answer, the (tokens, vocabulary) logits from which its tokens are chosen."""
        inputs, last = self._inputs(asks, [answer[:-1] for answer in answers], settings)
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

    def _serves(self, asks: Sequence[Ask], settings: Settings) -> bool:
        """Whether these prompts can go on from the prefill."""
        if self._cache is None or not can_share(settings):
            return False
        return all(self.assistant.after_picture(ask.prompt) for ask in asks)

    def _batches(self, asks: Sequence[Ask], settings: Settings) -> Iterator[list[int]]:
        """The indices of the prompts that are answered together."""
        if self._serves(asks, settings):
            # Prompts of one length need no padding between the picture and the question.
            kinds = [len(self.assistant.after_picture(ask.prompt) or ()) for ask in asks]
        else:
            # One prompt for each picture, so that the tower gets the same batch every time.
            turns: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
            kinds = [next(turns[ask.entry]) for ask in asks]
        order = sorted(range(len(asks)), key=kinds.__getitem__)
        for _, same in itertools.groupby(order, kinds.__getitem__):
            while batch := list(itertools.islice(same, len(self.paths))):
                yield batch

    def _encode(self, asks: Sequence[Ask]) -> dict[str, Any]:
        pictures = {path: self._load(path) for path in (self.paths[ask.entry] for ask in asks)}
        try:
            own = [pictures[self.paths[ask.entry]] for ask in asks]
            return self.assistant.encode(own, [ask.prompt for ask in asks])
        except (ValueError, RuntimeError):  # some processors refuse a picture for its shape
            for path, picture in pictures.items():
                try:
                    self.assistant.encode([picture], [PROBE])
                except (ValueError, RuntimeError) as error:
                    raise BadPictureError(path, f"the processor refuses it: {error}") from None
            raise

    def _inputs(
        self, asks: Sequence[Ask], answers: Sequence[list[int]], settings: Settings, beams: int = 1
    ) -> tuple[dict[str, Any], list[int]]:
        """Prompts that go on with these tokens, and the index of each prompt's last."""
        if self._serves(asks, settings):
            rests = [self.assistant.after_picture(ask.prompt) or [] for ask in asks]
            entries = torch.tensor([ask.entry for ask in asks], device=self.assistant.model.device)
            head = {name: x[..., entries, :] for name, x in self._head.items()}
            # `generate` repeats the other inputs for each beam.
            head[CACHE] = copy_of(self._cache, entries.repeat_interleave(beams))
        else:
            head, rests = self._encode(asks), [[]] * len(asks)
        last = [head["input_ids"].shape[1] + len(rest) - 1 for rest in rests]
        tails = [rest + answer for rest, answer in zip(rests, answers, strict=True)]
        return extended(head, tails, self.assistant.processor.tokenizer.pad_token_id), last


def _per_token(inputs: dict[str, Any]) -> dict[str, Tensor]:
    names = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {name: x for name, x in inputs.items() if name in (*names, "moe_mm_token_type_ids")}


def extended(head: dict[str, Any], tails: Sequence[list[int]], padding: int) -> dict[str, Any]:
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
