"""The text and visual attention ratios (TAR and VAR) of an answer's tokens."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.hf.config import active_config
from tvai_mca.hf.runtime.observer import Sight, observe
from tvai_mca.method.tokens import IMAGE, SINK, TEXT
from tvai_mca.plan import DECODE_QUERIES, Call, Plan


class Ratios:
    """The softmax weight of the query that chose each new token, in the boosted model.

    `tar`, `var` and `sink` are float32 (batch, new tokens, attention layers, heads) on the CPU.
    The rest of the weight is on the system prompt and on generated tokens.
    """

    def __init__(self) -> None:
        # By layer, pieces of (B, H, tokens, labels).
        self._sums: dict[int, list[Tensor]] = collections.defaultdict(list)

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
            raise ValueError(
                "nothing is recorded: inside the `with` block, call model.generate, or the model "
                "with boost_from"
            )
        by_layer = [torch.cat(pieces, dim=2)[..., label].cpu() for pieces in self._sums.values()]
        return torch.stack(by_layer).permute(1, 3, 0, 2)


@contextlib.contextmanager
def record(model: Any) -> Iterator[Ratios]:
    """Record the ratios of one call that this thread makes inside the block.

    That is a call of `model.generate`, or of the model with `boost_from`. The latter gives an entry
    for each token from `boost_from` on, and zeros after those in a row that has fewer.
    """
    ratios = Ratios()
    with observe(active_config(model), _Recorder(ratios._sums)):
        yield ratios


def of_rows(call: Call, rows: Tensor, plan: Plan) -> Call:
    """The call for these of its queries, (B, n), whose plan is given."""
    q = call.q.take_along_dim(rows.to(call.q.device)[:, None, :, None], dim=2)
    return call._replace(q=q, plan=plan.to(q.device), out=None)


class _Recorder:
    def __init__(self, sums: dict[int, list[Tensor]]) -> None:
        self.sums = sums

    def begin(self, sight: Sight) -> bool:
        if sight.answers is None:
            return False
        if self.sums:
            raise ValueError("a `with` block records one call of generate or of the model")
        pieces = sight.answers.split(DECODE_QUERIES, dim=1)  # only decode kernels give the sums
        self.pieces = [(rows, sight.plan(rows.clamp(min=0))) for rows in pieces]
        return True

    @torch.no_grad()
    def prefill(self, layer: int, group: int, call: Call, backend: str) -> None:
        for rows, plans in self.pieces:
            _, sums = ops.attend_with_sums(of_rows(call, rows.clamp(min=0), plans[group]), backend)
            self.sums[layer].append(
                sums.masked_fill((rows < 0).to(sums.device)[:, None, :, None], 0)
            )

    def decode(self, layer: int, call: Call, backend: str) -> Tensor:
        out, sums = ops.attend_with_sums(call, backend)
        self.sums[layer].append(sums[:, :, -1:])
        return out

    def end(self, new_tokens: int) -> None:
        for pieces in self.sums.values():
            del pieces[new_tokens:]
