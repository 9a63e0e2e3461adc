"""MCA's information flow: the attention from the instruction to each image token."""

from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.config import active_config
from tvai_mca.hf.runtime.observer import Sight, observe
from tvai_mca.lens.ratios import of_rows
from tvai_mca.method.tokens import TEXT
from tvai_mca.plan import Call


def flow(model: Any, **inputs: Any) -> list[Tensor]:
    """Run the prompt, and return for each row a float32 (layers, image tokens) tensor on the CPU.

    A value is the weight on that image token, averaged over heads and over the instruction tokens
    that follow an image. The tokens are in the prompt's order, so a grid's are in raster order.
    """
    meter = _Meter()
    with torch.no_grad(), observe(active_config(model), meter):
        model(**inputs, use_cache=False, logits_to_keep=1)
    received = torch.stack([layer.cpu() for layer in meter.layers], dim=1)
    return [row[:, image] for row, image in zip(received, meter.image, strict=True)]


class _Meter:
    def __init__(self) -> None:
        self.layers: list[Tensor] = []

    def begin(self, sight: Sight) -> bool:
        self.image = sight.tokens.image
        asks = (sight.labels == TEXT) & (self.image.cumsum(dim=1) > 0)
        counts = asks.sum(dim=1, keepdim=True)
        # The last rows of this order are the instruction's; shorter ones get rows of weight 0.
        self.queries = asks.int().argsort(stable=True)[:, -max(1, int(counts.max())) :]
        self.weights, self.counts = asks.gather(1, self.queries), counts.clamp(min=1)
        self.plans = sight.plan(self.queries)
        return True

    def prefill(self, layer: int, group: int, call: Call, backend: str) -> None:
        heads, device = call.q.shape[1], call.q.device
        call = of_rows(call, self.queries, self.plans[group])
        total = ops.weight_received(call, self.weights.to(device), backend)
        self.layers.append(total / (heads * self.counts.to(device)))

    def decode(self, layer: int, call: Call, backend: str) -> Tensor:
        return ops.attend(call, backend)

    def end(self, new_tokens: int) -> None:
        pass
