"""The chat template that is saved with a model."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tvai_mca.method.instruction import Template, read_image_marks, read_template

_LOCATION = ("cache_dir", "subfolder", "revision")
# The fields in which a config names the tokens that frame an image.
_MARK_FIELD = re.compile(r"((image|video|vision|frame)_(start|end)|[be]oi|visual_indicator)_token_")
_locations: dict[str, dict[str, Any]] = {}


class _Found(NamedTuple):
    template: Template
    image_marks: list[int]


def note_location(name: str, options: Mapping[str, Any]) -> None:
    """Remember the options of `from_pretrained` that also say where the processor is."""
    where = os.path.abspath(name) if os.path.isdir(name) else name
    given = {key: options[key] for key in _LOCATION if options.get(key)}
    _locations[name] = {"path_or_repo_id": where, **given}
    _folder.cache_clear()


def template_of(config: Any) -> Template:
    """The model's markers. They are kept in its config, for a copy saved without the processor."""
    name = config.name_or_path
    found = _read(_folder(name)) if name else None
    if found is not None and (own := found.template).user_turn:
        vars(config).update({f"tvai_mca_{key}": x for key, x in own._asdict().items() if x})
    if name and found is None and not hasattr(config, "tvai_mca_user_turn"):
        warnings.warn(
            f"{name} has no processor here to give its chat template, so a system prompt would be "
            "boosted. Save the processor there, or configure instruction_start.",
            stacklevel=1,
        )
    return Template._make(getattr(config, f"tvai_mca_{key}", []) for key in Template._fields)


def image_marks_of(config: Any) -> list[int]:
    """The tokens that frame an image. The tokenizer's are kept in the config, as markers are."""
    name = config.name_or_path
    if name and (found := _read(_folder(name))) is not None:
        config.tvai_mca_image_marks = found.image_marks
    elif name and not hasattr(config, "tvai_mca_image_marks"):
        warnings.warn(
            f"{name} has no processor here, so the prompt without its image keeps any tokens that "
            "frame the image. Save the processor there.",
            stacklevel=1,
        )
    marks = set(getattr(config, "tvai_mca_image_marks", ()))
    for field, ids in vars(config).items():
        if ids is not None and _MARK_FIELD.match(field):
            marks.update([ids] if isinstance(ids, int) else ids)
    return sorted(marks)


@functools.cache
def _folder(name: str) -> Path | None:
    from transformers.utils import cached_file

    where = _locations.get(name, {"path_or_repo_id": name})
    try:
        return Path(cached_file(**where, filename="config.json", local_files_only=True)).parent
    except (OSError, ValueError, TypeError):
        return None


def _read(folder: Path | None) -> _Found | None:
    """The processor may be saved or downloaded after the model, so look at the files each time."""
    try:
        files = [] if folder is None else list(os.scandir(folder))
        stamps = frozenset((file.name, file.stat().st_mtime_ns) for file in files if file.is_file())
    except OSError:
        return None
    return _load(folder, stamps) if stamps else None


@functools.lru_cache
def _load(folder: Path, stamps: frozenset[tuple[str, int]]) -> _Found | None:
    from transformers import AutoProcessor, AutoTokenizer

    found = None
    # A tokenizer can load where the processor cannot, and can be the one that has the template.
    for auto in (AutoProcessor, AutoTokenizer):
        if auto is AutoTokenizer and not (folder / "tokenizer_config.json").exists():
            break  # it would make up an empty one
        with contextlib.suppress(OSError, ValueError, ImportError, TypeError):
            processor = auto.from_pretrained(folder, trust_remote_code=False)
            found = _Found(read_template(processor), read_image_marks(processor))
            if found.template.user_turn:
                break
    return found
