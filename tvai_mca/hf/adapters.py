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
        if ours is not None:
            config.tvai_positions = from_json(ours, "the adapter's config")["positions"]
        return config

    @functools.wraps(stock_inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = self.peft_config[adapter_name]
        if hasattr(config, "tvai_positions"):
            model.set_attn_implementation(NAME)
            configure(model, positions=config.tvai_positions)
        owners = (part.tvai_config for part in model.modules() if hasattr(part, "tvai_config"))
        if (owner := next(owners, None)) is not None:
            config.tvai_owner = owner
        return stock_inject(self, model, adapter_name, *args, **kwargs)

    config_class.save_pretrained, tuner.inject_adapter = save_pretrained, inject_adapter
    config_class.from_json_file = classmethod(from_json_file)
    config_class.from_peft_type = classmethod(from_peft_type)
