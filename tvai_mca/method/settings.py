"""The settings of TVAI and MCA, and their stored form."""

import dataclasses
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tvai_mca.ops import BACKENDS
from tvai_mca.positions import SCHEMES

FORMAT = 1
TABLES = ("gains", "biases")
AGAINST = ("plain", "no_image", "noisy_image")
# The stored form leaves out these values, so a file that is silent on them means them.
UNSTORED = dict.fromkeys(TABLES) | {"against": "plain"}
_LARGEST = torch.finfo(torch.float32).max


def _number(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) <= _LARGEST):
        raise ValueError(f"must be a finite number that fits float32; got {value!r}")
    return float(value)


def _share(value: Any) -> float:
    if not 0 <= _number(value) <= 1:
        raise ValueError(f"must be between 0 and 1; got {value!r}")
    return float(value)


def _index(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"takes integers from 0; got {value!r}")
    return operator.index(value)


def _layers(value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable):
        raise ValueError(f"must be a range or a list of layers; got {value!r}")
    return tuple(sorted({_index(layer) for layer in value}))


def _one_of(choices: Iterable[str]) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in tuple(choices):
            raise ValueError(f"must be one of {', '.join(choices)}; got {value!r}")
        return value

    return check


def _table(value: Any) -> Tensor:
    """A table that is being learned stays the caller's own tensor. Any other is copied."""
    wanted = "must be a table of numbers with shape (layers, heads, 3)"
    try:
        table = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{wanted}: {error}") from None
    if table.ndim != 3 or table.shape[2] != 3 or table.is_complex() or table.dtype == torch.bool:
        raise ValueError(f"{wanted}; got {table.dtype} with shape {tuple(table.shape)}")
    if not table.float().isfinite().all():
        raise ValueError("must be finite in float32, and holds a NaN or an infinity")
    return table if table.requires_grad else table.to("cpu", torch.float32, copy=True)


def parse_layers(text: str) -> tuple[int, ...]:
    """Layers and half-open ranges as they are typed in a command: "5:21", "5,7,9" or "0:3,7"."""
    layers: set[int] = set()
    for part in str(text).split(","):
        if not (match := re.fullmatch(r"(\d{1,4})(?::(\d{1,4}))?", part.strip())):
            raise ValueError(f"layers must be given like 5:21 or 5,7,9; got {text!r}")
        start = int(match[1])
        stop = start + 1 if match[2] is None else int(match[2])
        if stop < start:
            raise ValueError(f"the layer range {match[0]} runs backwards")
        layers.update(range(start, stop))
    return tuple(sorted(layers))


def _setting(default: Any, check: Any, parse: Callable[[str], Any] | None, about: str) -> Any:
    """`parse` reads the setting from a command's text. A default of None allows None."""
    metadata = {"check": check, "parse": parse, "about": about}
    return dataclasses.field(default=default, metadata=metadata, repr=parse is not None)


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """Every setting is declared here, for `configure`, stored files and the commands alike.

    The defaults leave a model as it is. The columns of a table are the instruction, the image and
    the first token.
    """

    alpha: float = _setting(0.0, _number, float, "the gain on instruction text")
    beta: float = _setting(0.0, _number, float, "the gain on image tokens")
    gamma: float = _setting(1.0, _number, float, "the strength of contrast; 1 turns it off")
    text_layers: tuple[int, ...] = _setting(
        (), _layers, parse_layers, "where alpha applies, such as 5:21 (half-open) or 5,7,9"
    )
    image_layers: tuple[int, ...] = _setting((), _layers, parse_layers, "where beta applies")
    positions: str = _setting(
        "raster", _one_of(SCHEMES), str, f"one of {', '.join(SCHEMES)}; any but raster is MCA"
    )
    instruction_start: int | None = _setting(
        None, _index, int, "the first boosted text token, counted among a row's real tokens"
    )
    backend: str | None = _setting(None, _one_of(BACKENDS), str, f"one of {', '.join(BACKENDS)}")
    cutoff: float = _setting(
        0.1, _share, float, "contrast picks no token below this share of the best one's probability"
    )
    gains: Tensor | None = _setting(None, _table, None, "each head's gains, added to α and β")
    biases: Tensor | None = _setting(None, _table, None, "each head's biases")
    against: str = _setting(
        "plain", _one_of(AGAINST), str, f"what contrast subtracts: one of {', '.join(AGAINST)}"
    )

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            if (value := getattr(self, name)) is not None or field.default is not None:
                try:
                    object.__setattr__(self, name, field.metadata["check"](value))
                except ValueError as error:
                    raise ValueError(f"{name} {error}") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Settings):
            return False
        return all(_same(getattr(self, name), getattr(other, name)) for name in FIELDS)

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def mca(self) -> bool:
        return self.positions != "raster"

    @property
    def tables(self) -> dict[str, Tensor]:
        return {name: table for name in TABLES if (table := getattr(self, name)) is not None}

    def to_json(self, table: Callable[[Tensor], Any] | None = None) -> dict[str, Any]:
        """The stored form. A table is written as nested lists, or by the given function."""
        plain = {name: x for name, x in vars(self).items() if name not in TABLES}
        plain |= {name: list(x) for name, x in plain.items() if isinstance(x, tuple)}
        if self.against == UNSTORED["against"]:
            del plain["against"]
        tables = {name: (table or as_lists)(x) for name, x in self.tables.items()}
        return {"format": FORMAT} | plain | tables


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.float().cpu().equal(b.float().cpu())
    return type(a) is type(b) and a == b


def as_lists(table: Tensor) -> list[Any]:
    """With the fewest digits that give each float32 back."""
    return table.detach().float().cpu().numpy().astype(str).astype(float).tolist()


def from_json(stored: Any, origin: str) -> dict[str, Any]:
    """The settings that a stored object names."""
    if not isinstance(stored, Mapping):
        raise ValueError(f"{origin} must hold a JSON object of settings")
    fields = dict(stored)
    if (version := fields.pop("format", FORMAT)) != FORMAT:
        raise ValueError(
            f"{origin} has format {version!r}, and this tvai_mca reads format {FORMAT}. Upgrade it."
        )
    if unknown := fields.keys() - FIELDS.keys():
        raise ValueError(f"{origin} has unknown settings: {', '.join(sorted(unknown))}")
    return fields
