"""The point at which the lens looks into a model. With no observer, it costs one test for None."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor

from tvai_mca.hf.history import History
from tvai_mca.plan import Call


class Observer(Protocol):
    def begin(self, step: Any, history: History, plans: Any, generating: bool) -> bool:
        """Say whether to watch this pass. `plans(tokens, boost)` plans any tokens' attention."""

    def prefill(self, call: Call, window: int | None, backend: str) -> None:
        """See one layer's call: all the decoder's queries, and the boosted model's keys."""

    def decode(self, call: Call, backend: str) -> Tensor:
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
