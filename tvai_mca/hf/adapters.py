"""peft saves an adapter without the model's config, so its MCA scheme goes in the adapter's own.

The saved `peft_type` is one that peft refuses without this package, in an error that quotes it.
"""

import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from tvai_mca.hf.settings import FORMAT, MCA_NOTICE, NAME, configure, from_json, settings_of

_KEY = "tvai_mca"


def install(peft: ModuleType) -> None:
    config_class, tuner = peft.config.PeftConfigMixin, peft.tuners.tuners_utils.BaseTuner
    stock_save, stock_inject = config_class.save_pretrained, tuner.inject_adapter
    stock_add = peft.PeftModel.add_adapter
    stock_read, stock_build = config_class.from_json_file, config_class.from_peft_type.__func__

    @functools.wraps(stock_save)
    def save_pretrained(config: Any, save_directory: str, **kwargs: Any) -> None:
        stock_save(config, save_directory, **kwargs)
        scheme = getattr(config, "tvai_positions", "raster")
        if getattr(config, "tvai_owner", None) is not None:
            scheme = settings_of(config.tvai_owner).positions
        if scheme != "raster":
            path = Path(save_directory, peft.utils.CONFIG_NAME)
            saved = json.loads(path.read_bytes())
            saved["peft_type"] += MCA_NOTICE
            saved[_KEY] = {"format": FORMAT, "positions": scheme}
            path.write_text(json.dumps(saved, indent=2), encoding="utf-8")

    def from_json_file(cls: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        saved = stock_read(*args, **kwargs)
        if _KEY in saved:
            saved["peft_type"] = saved["peft_type"].removesuffix(MCA_NOTICE)
        return saved

    def from_peft_type(cls: Any, **saved: Any) -> Any:
        ours = saved.pop(_KEY, None)
        config = stock_build(cls, **saved)
        stored = {} if ours is None else from_json(ours, "the adapter's config")
        config.tvai_positions = stored.get("positions", "raster")
        return config

    @functools.wraps(stock_inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        _bind(self.peft_config[adapter_name], model, alone=len(self.peft_config) == 1)
        return stock_inject(self, model, adapter_name, *args, **kwargs)

    @functools.wraps(stock_add)
    def add_adapter(
        self: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if peft_config.is_prompt_learning:  # which is not injected
            _bind(peft_config, self.base_model, alone=self.peft_config.keys() <= {adapter_name})
        return stock_add(self, adapter_name, peft_config, *args, **kwargs)

    config_class.save_pretrained, tuner.inject_adapter = save_pretrained, inject_adapter
    config_class.from_json_file = classmethod(from_json_file)
    config_class.from_peft_type = classmethod(from_peft_type)
    peft.PeftModel.add_adapter = add_adapter


def _bind(adapter: Any, model: Any, alone: bool) -> None:
    """Tie an adapter's config to its model's, and give the model a loaded adapter's scheme."""
    owner = next((p.tvai_config for p in model.modules() if hasattr(p, "tvai_config")), None)
    current = "raster" if owner is None else settings_of(owner).positions
    wanted = getattr(adapter, "tvai_positions", current)
    if wanted != current and not alone:
        raise ValueError(
            f"this adapter was saved with {wanted} positions, and those on the model use {current}"
        )
    if wanted != "raster" and hasattr(adapter, "tvai_positions"):
        model.set_attn_implementation(NAME)
        configure(model, positions=wanted)
    if owner is not None:
        adapter.tvai_owner = owner
