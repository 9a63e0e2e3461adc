"""The arms of an evaluation, as `--arm` spells them."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tvai_mca.method.presets import PRESETS
from tvai_mca.method.settings import FIELDS, Settings

_NAME = re.compile(r"\w[\w.+-]*")  # it becomes the start of a file's name


class Arm(NamedTuple):
    name: str
    preset: str | None
    changes: dict[str, Any]


def parse_arm(text: str) -> Arm:
    """`[NAME=][PRESET][,SETTING=VALUE...]`. Without a name, it is named after the rest."""
    name, equals, rest = text.partition("=")
    if not (equals and _NAME.fullmatch(name)) or name.replace("-", "_") in FIELDS:
        name, rest = "", text
    parts = re.split(r",(?=[\w-]+=)", rest)  # a list of layers has commas too
    preset = None if re.match(r"[\w-]+=", parts[0]) else parts.pop(0)
    if not name:
        stem = preset if preset is None or preset in PRESETS else Path(preset).stem
        name = "-".join(_NAME.findall(" ".join([stem or "", *parts]))) or "arm"
    if name.casefold() == "stock":
        raise ValueError("stock is always run; give this arm another name")
    return Arm(name, preset, dict(map(_change, parts)))


def _change(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    typed = [own for own, field in FIELDS.items() if field.metadata["parse"]]
    if name not in typed:
        raise ValueError(f"there is no setting {name!r}, only {', '.join(typed)}")
    return name, getattr(Settings(**{name: FIELDS[name].metadata["parse"](value)}), name)
