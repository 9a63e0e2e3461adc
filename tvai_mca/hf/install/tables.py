"""A config's tables go in a file beside it, which keeps `config.json` short."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from tvai_mca.files import write_object
from tvai_mca.hf.config import TABLE_FILE, StoredTable
from tvai_mca.hf.install.wrap import Stock, wrap
from tvai_mca.method.presets import read_file
from tvai_mca.method.settings import FORMAT, TABLES, Settings, as_lists

_WHERE = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def install() -> None:
    wrap(PreTrainedConfig, "save_pretrained", _save)
    wrap(PreTrainedConfig, "get_config_dict", _load)


def spelled_out(stored: dict[str, Any]) -> dict[str, Any]:
    """A config's settings, with the numbers of its tables."""
    return {k: as_lists(x.table) if isinstance(x, StoredTable) else x for k, x in stored.items()}


def _save(stock: Stock, config: Any, /, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    stock(config, save_directory, *args, **kwargs)
    stored = vars(config).get("tvai_mca") or {}
    if tables := {name: x for name, x in stored.items() if isinstance(x, StoredTable)}:
        write_object(Path(save_directory, TABLE_FILE), {"format": FORMAT} | spelled_out(tables))


def _load(stock: Stock, cls: Any, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    """A file that is missing is an error only once the settings are used."""
    place = pretrained_model_name_or_path
    fields, unused = stock(cls, place, **kwargs)
    stored = fields.get("tvai_mca")
    if isinstance(stored, dict) and (names := [n for n in TABLES if stored.get(n) == TABLE_FILE]):
        where = {key: kwargs[key] for key in _WHERE if kwargs.get(key)}
        try:
            path = cached_file(
                Path(place).parent if Path(place).is_file() else place, TABLE_FILE, **where
            )
        except OSError:
            return fields, unused
        tables = Settings(**read_file(Path(path))).tables
        stored.update({name: StoredTable(tables[name]) for name in names if name in tables})
    return fields, unused
