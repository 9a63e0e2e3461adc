"""The attention that each image token receives, from the instruction or from an answer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.config import active_config
from tvai_mca.hf.runtime.observer import Sight, observe
from tvai_mca.lens.ratios import of_rows
from tvai_mca.method.tokens import TEXT
from tvai_mca.plan import Call

# From a pass to sets of its rows. Each set is (B, n), with -1 where a batch entry has fewer.
Choice = Callable[[Sight], list[Tensor]]


def flow(model: Any, **inputs: Any) -> list[Tensor]:
    """Run the prompt, and return for each row a float32 (layers, image tokens) tensor on the CPU.

    This is MCA's information flow. A value is the weight on that image token, averaged over heads
    and over the instruction tokens that follow an image. The tokens are in the prompt's order, so
    a grid's are in raster order.
    """

    def instruction(sight: Sight) -> list[Tensor]:
        asks = (sight.labels == TEXT) & (sight.tokens.image.cumsum(dim=1) > 0)
        rows = sight.tokens.indices.where(asks, -1).sort().values
        return [rows[:, -max(1, int(asks.sum(dim=1).max())) :]]

    return [own[0] for own in _received(model, instruction, inputs)]


def gaze(model: Any, spans: Sequence[range], *, boost_from: Any, **inputs: Any) -> list[Tensor]:
    """Score an answer, and return for each row a float32 (spans, layers, image tokens) CPU tensor.

    `inputs` hold the prompt and the answer, and each span is a range of the answer's tokens. A
    value is the weight on that image token, averaged over heads and over the queries that choose
    the span's tokens. A row whose answer ends before a span gets zeros.
    """

    def in_spans(sight: Sight) -> list[Tensor]:
        count = 0 if sight.answers is None else sight.answers.shape[1]
        inside = (span and min(span) >= 0 and max(span) < count for span in spans)
        if sight.answers is None or not (spans and all(inside)):
            raise ValueError(f"spans must be ranges within range({count}), and none may be empty")
        return [sight.answers[:, list(span)] for span in spans]

    return _received(model, in_spans, inputs | {"boost_from": boost_from})


def _received(model: Any, choose: Choice, inputs: dict[str, Any]) -> list[Tensor]:
    meter = _Meter(choose)
    with torch.no_grad(), observe(active_config(model), meter):
        model(**inputs, use_cache=False, logits_to_keep=1)
    received = torch.stack([layer.cpu() for layer in meter.layers], dim=2)
    return [row[..., image] for row, image in zip(received, meter.image, strict=True)]


class _Meter:
    def __init__(self, choose: Choice) -> None:
        self.choose, self.layers = choose, list[Tensor]()

    def begin(self, sight: Sight) -> bool:
        self.image = sight.tokens.image
        sets = ((rows.clamp(min=0), rows >= 0) for rows in self.choose(sight))
        self.sets = [(rows, real, sight.plan(rows)) for rows, real in sets]
        return True

    def prefill(self, layer: int, group: int, call: Call, backend: str) -> None:
        heads, device, means = call.q.shape[1], call.q.device, []
        for rows, real, plans in self.sets:
            plan, real = plans[group], real.to(device)
            total = ops.weight_received(of_rows(call, rows, plan), real, backend)
            means.append(total / (heads * real.sum(dim=1, keepdim=True).clamp(min=1)))
        self.layers.append(torch.stack(means, dim=1))

    def decode(self, layer: int, call: Call, backend: str) -> Tensor:
        return ops.attend(call, backend)

    def end(self, new_tokens: int) -> None:
        pass
