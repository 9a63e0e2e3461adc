"""The engine that runs transformers' `generate`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.engine import Answer, Order
from tvai_mca.eval.scene import Scene, can_share
from tvai_mca.eval.tower import remembering
from tvai_mca.files import fingerprint
from tvai_mca.hf.config import active_config, settings_of
from tvai_mca.method.settings import Settings


class TransformersEngine:
    """`look` gives the scene of some pictures under some positions, if a caller keeps scenes."""

    def __init__(
        self, assistant: Assistant, look: Callable[[tuple[Path, ...], str], Scene] | None = None
    ) -> None:
        self.assistant, self._look = assistant, look

    def settings(self, **changes: Any) -> Settings:
        return settings_of(active_config(self.assistant.model), changes)

    def identity(self) -> dict[str, Any]:
        own = self.assistant
        dtype = str(own.dtype).removeprefix("torch.")
        return {
            "model": own.name,
            "dtype": dtype,
            "tiles": own.tiles,
            "weights": fingerprint(own.model),
        }

    def answer(
        self, pictures: Mapping[Path, Image], orders: Sequence[Order]
    ) -> Iterator[list[Answer]]:
        paths, model = tuple(pictures), self.assistant.model
        look = functools.cache(functools.partial(Scene, self.assistant, load=pictures.__getitem__))
        asked_again = sum(len(order.asks) for order in orders) > len(paths)
        with remembering(model) if asked_again else contextlib.nullcontext():
            for order in orders:
                if can_share(order.settings) and (asked_again or self._look):
                    scene = (self._look or look)(paths, order.settings.positions)
                else:
                    scene = look(paths, None)
                yield scene.answers(*order)
