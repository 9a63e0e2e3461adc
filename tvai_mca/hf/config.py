"""A model's settings, and their place in its config."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tvai_mca.hf.models.families import family_of
from tvai_mca.method.presets import Preset, Size, changed, check_tables, read_preset
from tvai_mca.method.settings import TABLES, Settings, from_json

NAME = "tvai_triton"
TABLE_FILE = "tvai_mca_tables.json"
_LARGEST_VICUNA_VOCABULARY = 33_000


class StoredTable(str):
    """A table in a config. It prints and saves as the name of the file that holds its numbers."""

    table: Tensor

    def __new__(cls, table: Tensor) -> "StoredTable":
        stored = super().__new__(cls, TABLE_FILE)
        stored.table = table
        return stored

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTable, (self.table.detach(),)


def configure(model: Any, *, preset: Preset | None = None, **settings: Any) -> Settings:
    """Change the settings that are named, and return them all. `save_pretrained` saves them.

    A call of `generate` that is under way keeps the settings that it began with.

    Args:
        model: a model loaded with `attn_implementation="tvai_triton"`, or a wrapper around one.
        preset: a preset's name, or the path of a settings file. Other keywords override it.
        settings: any fields of `tvai_mca.Settings`, such as `alpha`, `beta`, `gamma`, `positions`.
    """
    config = active_config(model)
    new = settings_of(config, {"preset": preset, **settings})
    store_settings(config, new)
    return new


def active_config(model: Any) -> Any:
    """The config that holds the settings of a model that runs our attention."""
    from tvai_mca.hf.compat import implementation  # which imports transformers

    for module in model.modules():
        if hasattr(module, "tvai_config") and implementation(module.config) == NAME:
            return module.tvai_config
    raise ValueError(
        f"{type(model).__name__} does not run our attention. It needs "
        f'attn_implementation="{NAME}" or model.set_attn_implementation("{NAME}").'
    )


def settings_of(config: Any, changes: Any = None) -> Settings:
    """The model's preset, under its stored settings, under any keywords of `configure`."""
    size, stored = size_of(config), vars(config).get("tvai_mca")
    fields = {} if stored is None else from_json(stored, "config.tvai_mca")
    for name in fields.keys() & TABLES:
        if type(fields[name]) is str:
            raise ValueError(
                f"this model's {name} are in {TABLE_FILE}, which is not with its config"
            )
        fields[name] = getattr(fields[name], "table", fields[name])
    settings = Settings(**read_preset(_default_preset(config), size.depth) | fields)
    check_tables(settings, size)
    if changes is not None:
        if not isinstance(changes, dict):
            raise TypeError(f"tvai takes a dict of configure's keywords; got {changes!r}")
        settings = changed(settings, size, **changes)
    if settings.mca and isinstance(reason := family_of(config).grids, str):
        raise ValueError(f'{config.model_type} takes only positions="raster": {reason}')
    return settings


def store_settings(config: Any, settings: Settings) -> None:
    config.tvai_mca = settings.to_json(table=StoredTable)


def has_mca(config: Any) -> bool:
    stored = vars(config).get("tvai_mca")
    return isinstance(stored, Mapping) and stored.get("positions", "raster") != "raster"


def check_mca_applies(config: Any, name: str | None) -> None:
    if has_mca(config) and name != NAME:
        raise ValueError(
            f"this model was saved with MCA positions or given them, and {name} attention would "
            f'ignore them. Use attn_implementation="{NAME}", or leave that argument out. To drop '
            'MCA, call tvai_mca.configure(model, positions="raster") before you switch.'
        )


def size_of(config: Any) -> Size:
    text = config.get_text_config()
    return Size(text.num_hidden_layers, text.num_attention_heads)


def _default_preset(config: Any) -> str:
    """LLaVA-1.5 is a CLIP tower on Vicuna; the `llava` model type covers many other models too."""
    is_llava_1_5 = (
        config.model_type == "llava"
        and config.vision_config.model_type == "clip_vision_model"
        and config.text_config.model_type == "llama"
        and config.text_config.vocab_size <= _LARGEST_VICUNA_VOCABULARY
    )
    return "llava-1.5/captions" if is_llava_1_5 else "generic"
