"""The text and visual attention ratios (TAR and VAR) of generated tokens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.history import History
from tvai_mca.hf.observer import observe
from tvai_mca.hf.settings import active_config
from tvai_mca.hf.step import Step, pick_plan
from tvai_mca.hf.tokens import IMAGE, SINK, TEXT
from tvai_mca.plan import Call


class Ratios:
    """The softmax weight of the query that chose each new token, in the boosted model.

    `tar`, `var` and `sink` are float32 (batch, new tokens, layers, heads) on the CPU. The rest of
    the weight is on the system prompt and on generated tokens.
    """

    def __init__(self) -> None:
        self._sums: list[Tensor] = []  # (B, H, rows, labels), by token and then by layer
        self._depth = 0

    @property
    def tar(self) -> Tensor:
        """The weight on the instruction text."""
        return self._of(TEXT)

    @property
    def var(self) -> Tensor:
        """The weight on image and video tokens."""
        return self._of(IMAGE)

    @property
    def sink(self) -> Tensor:
        """The weight on the first token."""
        return self._of(SINK)

    def _of(self, label: int) -> Tensor:
        if not self._sums:
            raise ValueError("nothing is recorded: call model.generate inside the `with` block")
        by_layer = [
            torch.stack([sums[:, :, -1, label] for sums in self._sums[layer :: self._depth]]).cpu()
            for layer in range(self._depth)
        ]
        return torch.stack(by_layer).permute(2, 1, 0, 3)


@contextlib.contextmanager
def record(model: Any) -> Iterator[Ratios]:
    """Record the ratios of one call of `model.generate`, made inside the block by this thread."""
    ratios = Ratios()
    with observe(active_config(model), _Recorder(ratios)):
        yield ratios


def check_observable(step: Step, history: History) -> None:
    if history.labels is None:
        raise ValueError("the lens needs to know the image tokens; pass image_mask")
    if step.backend == "reference":
        raise ValueError('the lens needs the "triton" or the "torch" backend')


class _Recorder:
    def __init__(self, ratios: Ratios) -> None:
        self.ratios = ratios

    def begin(self, step: Step, history: History, plans: Any, generating: bool) -> bool:
        if generating:
            check_observable(step, history)
            if self.ratios._sums:
                raise ValueError("a `with` block records one call of generate")
            self.step, self.plans = step, plans(history.tokens.last_real(), True)
            self.ratios._depth = len(step.gains)
        return generating

    def prefill(self, call: Call, window: int | None, backend: str) -> None:
        assert self.step.last_rows is not None
        q = call.q
        row = self.step.last_rows[:, None, -1:, None].to(q.device)
        last = q.gather(2, row.expand(-1, q.shape[1], 1, q.shape[3]))
        self.decode(call._replace(q=last, plan=pick_plan(self.plans, window).to(q.device)), backend)

    def decode(self, call: Call, backend: str) -> Tensor:
        out, sums = ops.attend_with_sums(call, backend)
        self.ratios._sums.append(sums)
        return out

    def end(self, new_tokens: int) -> None:
        del self.ratios._sums[new_tokens * self.ratios._depth :]
