"""The point at which the lens looks into a model. With no observer, it costs one test for None."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tvai_mca.method.tokens import Tokens
from tvai_mca.plan import Call, Plan


class Sight(NamedTuple):
    """What an observer learns of a prefill.

    labels: (B, L), each token's segment.
    answers: (B, n), the rows that predict an answer's tokens, and -1 after the last. None for a
        call that neither generates nor scores.
    plan: from any rows, (B, n), to their plan in each group of layers, in the boosted model.
    """

    tokens: Tokens
    labels: Tensor
    answers: Tensor | None
    plan: Callable[[Tensor], tuple[Plan, ...]]


class Observer(Protocol):
    def begin(self, sight: Sight) -> bool:
        """Say whether to watch this pass."""

    def prefill(self, layer: int, group: int, call: Call, backend: str) -> None:
        """See one layer's call: all the decoder's rows, and the boosted model's keys."""

    def decode(self, layer: int, call: Call, backend: str) -> Tensor:
        """Run one layer's decode step, in place of `ops.attend`."""

    def end(self, new_tokens: int) -> None:
        """Learn how many of the steps seen gave a token that `generate` returns."""


_watching: ContextVar[tuple[Any, Observer] | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observe(config: Any, observer: Observer) -> Iterator[None]:
    """Watch the model that has this config, in this thread."""
    token = _watching.set((config, observer))
    try:
        yield
    finally:
        _watching.reset(token)


def observer_of(config: Any) -> Observer | None:
    watching = _watching.get()
    return watching[1] if watching is not None and watching[0] is config else None
