"""peft saves an adapter without the model's config, so the settings go in the adapter's own.

With MCA, the saved `peft_type` is one that peft refuses without this package.
In memory, an adapter's config may have `tvai_saved`, the settings that it was read with, and
`tvai_owner`, the config that holds its model's.
"""

import importlib
import json
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

from tvai_mca.files import write_object
from tvai_mca.hf.config import NAME, settings_of, store_settings
from tvai_mca.hf.install.marks import MCA_NOTICE, note_unused_settings
from tvai_mca.hf.install.tables import spelled_out
from tvai_mca.hf.install.wrap import Stock, wrap
from tvai_mca.method.settings import FORMAT, UNSTORED, from_json

_KEY, _FILE = "tvai_mca", "adapter_config.json"
_FOLDER_KEYWORDS = ("model_id", "peft_model_id", "model_name_or_path")
# By id, since the configs of people who do not use this package get no attribute of ours.
_read_without_settings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install(peft: ModuleType) -> None:
    if not hasattr(peft, "PeftModel"):  # something else of that name
        return
    config_class = peft.config.PeftConfigMixin
    wrap(config_class, "save_pretrained", _write_config)
    wrap(config_class, "from_json_file", _read_config)
    wrap(config_class, "from_peft_type", _build_config)
    wrap(peft.tuners.tuners_utils.BaseTuner, "inject_adapter", _inject)
    wrap(peft.PeftModel, "add_adapter", _add)
    wrap(peft.PeftModel, "load_adapter", check_load)
    wrap(peft.PeftModel, "save_pretrained", _save)
    wrap(importlib.import_module("peft.utils.hotswap"), "hotswap_adapter", check_load)


def note_owner(model: Any) -> None:
    """Tie a model's adapters to its settings, as is due before a save: models can share one."""
    for part in model.modules():
        adapters = vars(part).get("peft_config") or vars(part).get("_peft_config")
        for adapter in adapters.values() if isinstance(adapters, dict) else ():
            _tie(adapter, model)


def _write_config(stock: Stock, adapter: Any, /, save_directory: str, **kwargs: Any) -> None:
    stock(adapter, save_directory, **kwargs)
    settings = getattr(adapter, "tvai_saved", None)
    if hasattr(adapter, "tvai_owner"):
        settings = getattr(adapter.tvai_owner, _KEY, None)
    if settings:
        path = Path(save_directory, _FILE)
        saved = json.loads(path.read_bytes()) | {_KEY: {"format": FORMAT} | spelled_out(settings)}
        if _scheme(settings) != "raster":
            saved["peft_type"] += MCA_NOTICE
        write_object(path, saved)


def _read_config(stock: Stock, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    saved = stock(*args, **kwargs)
    if _KEY in saved:
        saved["peft_type"] = saved["peft_type"].removesuffix(MCA_NOTICE)
    return saved


def _build_config(stock: Stock, cls: Any, /, **saved: Any) -> Any:
    ours = saved.pop(_KEY, None)
    adapter = stock(cls, **saved)
    if ours is None:
        _read_without_settings[id(adapter)] = adapter
    else:
        adapter.tvai_saved = from_json(ours, "the adapter's config")
    return adapter


def _inject(
    stock: Stock, tuner: Any, /, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    _receive(tuner.peft_config[adapter_name], model, alone=len(tuner.peft_config) == 1)
    return stock(tuner, model, adapter_name, *args, **kwargs)


def _add(
    stock: Stock, model: Any, /, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any
) -> Any:
    if peft_config.is_prompt_learning:  # which is not injected
        _receive(peft_config, model.base_model, alone=model.peft_config.keys() <= {adapter_name})
    return stock(model, adapter_name, peft_config, *args, **kwargs)


def check_load(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Weights that go into an adapter which is there already come without their config."""
    result = stock(model, *args, **kwargs)
    folder = next(filter(None, (*args[:1], *map(kwargs.get, _FOLDER_KEYWORDS))), "")
    path = Path(folder, kwargs.get("subfolder") or "", _FILE)
    if folder and path.is_file() and MCA_NOTICE.encode() in (text := path.read_bytes()):
        _check_scheme(json.loads(text)[_KEY], model)
    return result


def _save(stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    note_owner(model)
    return stock(model, *args, **kwargs)


def _receive(adapter: Any, model: Any, alone: bool) -> None:
    """A model takes the settings of its first adapter, which can turn MCA on but not off."""
    saved = dict(getattr(adapter, "tvai_saved", {}))
    if not alone and (saved or id(adapter) in _read_without_settings):
        _check_scheme(saved, model)
    elif saved:
        if _scheme(saved) == "raster":
            saved.pop("positions", None)
        else:
            model.set_attn_implementation(NAME)
        config = _settings_holder(model) or model.config
        store_settings(config, settings_of(config, UNSTORED | saved))
        note_unused_settings(config)
    _tie(adapter, model)


def _check_scheme(saved: dict[str, Any], model: Any) -> None:
    current = _scheme(getattr(_settings_holder(model), _KEY, {}))
    if _scheme(saved) != current:
        raise ValueError(
            f"this adapter was saved with {_scheme(saved)} positions, and the model uses {current}"
        )


def _tie(adapter: Any, model: Any) -> None:
    vars(adapter).pop("tvai_owner", None)
    if (config := _settings_holder(model)) is not None:
        adapter.tvai_owner = config


def _settings_holder(model: Any) -> Any:
    """The config with the model's settings; None if the model has nothing to do with us."""
    ours = (vars(part)["tvai_config"] for part in model.modules() if "tvai_config" in vars(part))
    configs = (vars(part).get("config") for part in model.modules())
    return next(ours, None) or next((c for c in configs if hasattr(c, _KEY)), None)


def _scheme(settings: dict[str, Any]) -> str:
    return settings.get("positions", "raster")
