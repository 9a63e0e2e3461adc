"""What `caption`, `eval` and `tune` need of whatever runs the model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tvai_mca.method.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image


class Sampling(NamedTuple):
    """How tokens are chosen. A temperature of 0 takes the best one, or with beams the best text.

    Each default turns its option off, except that no `repetition_penalty` means the checkpoint's.
    """

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float | None = None
    num_beams: int = 1


class Ask(NamedTuple):
    """A prompt about the picture at this place in a batch. Only `seed` decides what is sampled."""

    entry: int
    prompt: str
    seed: int = 0


class Order(NamedTuple):
    """Prompts that are answered in the same way."""

    asks: Sequence[Ask]
    settings: Settings
    sampling: Sampling


class Answer(NamedTuple):
    """`tokens` include the end token. `seconds` is its share of the time after the first token."""

    text: str
    tokens: list[int]
    seconds: float | None = None


class BadPictureError(OSError):
    """One picture cannot be read, or the model does not take it. The others are not at fault."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"cannot read the picture {path}: {reason}")
        self.path = path


class Engine(Protocol):
    def settings(self, **changes: Any) -> Settings:
        """The model's own settings, under any keywords of `configure`."""

    def identity(self) -> dict[str, Any]:
        """As JSON, all that answers depend on beside pictures and orders. It includes "dtype"."""

    def answer(
        self, pictures: "Mapping[Path, Image]", orders: Sequence[Order]
    ) -> Iterator[list[Answer]]:
        """The answers to each order in turn. They come together so that they can share work."""
