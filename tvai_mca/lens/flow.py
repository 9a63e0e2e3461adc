"""MCA's information flow: the attention from the instruction to each image token."""

from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.history import History
from tvai_mca.hf.observer import observe
from tvai_mca.hf.settings import active_config
from tvai_mca.hf.step import Step, pick_plan
from tvai_mca.hf.tokens import TEXT
from tvai_mca.lens.ratios import check_observable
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

    def begin(self, step: Step, history: History, plans: Any, generating: bool) -> bool:
        check_observable(step, history)
        assert history.labels is not None
        self.image = history.tokens.image
        asks = (history.labels == TEXT) & (self.image.cumsum(dim=1) > 0)
        counts = asks.sum(dim=1, keepdim=True)
        # The last rows of this order are the instruction's; shorter ones get rows of weight 0.
        self.queries = asks.int().argsort(stable=True)[:, -max(1, int(counts.max())) :]
        self.weights, self.counts = asks.gather(1, self.queries), counts.clamp(min=1)
        self.plans = plans(self.queries, True)
        return True

    def prefill(self, call: Call, window: int | None, backend: str) -> None:
        (_, heads, _, dim), device = call.q.shape, call.q.device
        q = call.q.gather(2, self.queries.to(device)[:, None, :, None].expand(-1, heads, -1, dim))
        call = call._replace(q=q, plan=pick_plan(self.plans, window).to(device))
        total = ops.weight_received(call, self.weights.to(device), backend)
        self.layers.append(total / (heads * self.counts.to(device)))

    def decode(self, call: Call, backend: str) -> Tensor:
        return ops.attend(call, backend)

    def end(self, new_tokens: int) -> None:
        pass
