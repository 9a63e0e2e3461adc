"""Where in the image a model looks while it writes each part of an answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.config import active_config
from tvai_mca.hf.runtime.observer import Sight, observe
from tvai_mca.lens.ratios import of_rows
from tvai_mca.plan import Call


def gaze(model: Any, spans: Sequence[range], *, boost_from: Any, **inputs: Any) -> list[Tensor]:
    """Score an answer, and return for each row a float32 (spans, layers, image tokens) CPU tensor.

    `inputs` hold the prompt and the answer, and each span is a range of the answer's tokens. A
    value is the weight on that image token, averaged over heads and over the queries that choose
    the span's tokens. A row whose answer ends before a span gets zeros.
    """
    meter = _Meter(spans)
    with torch.no_grad(), observe(active_config(model), meter):
        model(**inputs, boost_from=boost_from, use_cache=False, logits_to_keep=1)
    received = torch.stack([layer.cpu() for layer in meter.layers], dim=2)
    return [row[..., image] for row, image in zip(received, meter.image, strict=True)]


class _Meter:
    def __init__(self, spans: Sequence[range]) -> None:
        self.spans, self.layers = spans, list[Tensor]()

    def begin(self, sight: Sight) -> bool:
        count = 0 if sight.answers is None else sight.answers.shape[1]
        inside = (span and min(span) >= 0 and max(span) < count for span in self.spans)
        if sight.answers is None or not (self.spans and all(inside)):
            raise ValueError(f"spans must be ranges within range({count}), and none may be empty")
        self.image, self.parts = sight.tokens.image, []
        for rows in (sight.answers[:, list(span)] for span in self.spans):
            self.parts.append((rows.clamp(min=0), rows >= 0, sight.plan(rows.clamp(min=0))))
        return True

    def prefill(self, layer: int, group: int, call: Call, backend: str) -> None:
        heads, device, means = call.q.shape[1], call.q.device, []
        for rows, real, plans in self.parts:
            plan, real = plans[group], real.to(device)
            total = ops.weight_received(of_rows(call, rows, plan), real, backend)
            means.append(total / (heads * real.sum(dim=1, keepdim=True).clamp(min=1)))
        self.layers.append(torch.stack(means, dim=1))

    def decode(self, layer: int, call: Call, backend: str) -> Tensor:
        return ops.attend(call, backend)

    def end(self, new_tokens: int) -> None:
        pass
