"""From our sampling options to the keywords of `generate`, and a clock for its steps."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from tvai_mca.eval.engine import Sampling


def keywords(
    sampling: Sampling, seeds: Sequence[int], device: torch.device, processors: Sequence[Any]
) -> dict[str, Any]:
    """For a call with `do_sample=False`, and with one row for each seed."""
    draw = [_Draw(sampling, seeds, device)] if sampling.temperature else []
    options = {"num_beams": sampling.num_beams, "logits_processor": [*processors, *draw]}
    if sampling.repetition_penalty is not None:
        options["repetition_penalty"] = sampling.repetition_penalty
    return options


class _Draw(transformers.TemperatureLogitsWarper):
    """Samples each row from its own generator, so that no answer depends on the rest of its batch.

    As a temperature warper, it comes after the cut-off of contrast.
    """

    def __init__(self, sampling: Sampling, seeds: Sequence[int], device: torch.device) -> None:
        super().__init__(float(sampling.temperature))
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._limits = transformers.LogitsProcessorList()
        if sampling.top_k:
            self._limits.append(transformers.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self._limits.append(transformers.TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._limits.append(transformers.MinPLogitsWarper(sampling.min_p))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        chances = self._limits(input_ids, super().__call__(input_ids, scores)).softmax(dim=1)
        rows = zip(chances, self._generators, strict=True)
        tokens = torch.stack([torch.multinomial(row, 1, generator=own) for row, own in rows])
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0)


class Clock:
    """A logits processor that changes nothing, and counts the time from the first token on.

    Where one CPU thread does all the work, it counts that thread's time, which other programs
    do not add to.
    """

    def __init__(self, device: torch.device) -> None:
        alone = device.type == "cpu" and torch.get_num_threads() == 1
        self._now, self._start = time.thread_time if alone else time.perf_counter, 0.0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._start:
            scores[0, 0].item()  # waits for the prefill
            self._start = self._now()
        return scores

    def seconds(self) -> float:
        return self._now() - self._start
