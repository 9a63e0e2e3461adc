"""Keeping apart models that are built from one config object.

A model's attention and settings rest in its config, which transformers changes in place. So before
a config goes to another model, the one that has it takes a copy, if either runs our attention.
"""

import copy
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from tvai_mca.hf.compat import implementation
from tvai_mca.hf.config import NAME

_models: weakref.WeakSet[Any] = weakref.WeakSet()  # those that are no part of another
_lock = threading.RLock()


def note_model(model: Any) -> None:
    with _lock:
        _models.difference_update(model.modules())
        _models.add(model)


def whole_of(part: Any) -> Any:
    """The outermost model that holds `part`."""
    with _lock:
        return next((model for model in _models if part in model.modules()), part)


def release(config: Any, attention: Any = None, keeper: Any = None) -> None:
    """Take `config`, which is about to get `attention`, from every model but `keeper`."""
    configs = list(_with_sub_configs(config))
    if NAME not in str(attention) and NAME not in map(implementation, configs):
        return
    ids = set(map(id, configs))
    with _lock:
        for model in _models:
            if model is not keeper and ids.intersection(map(id, _with_sub_configs(model.config))):
                _take_copy(model)


def _with_sub_configs(config: Any) -> Iterator[Any]:
    if isinstance(config, PreTrainedConfig):
        yield config
        for name in config.sub_configs:
            yield from _with_sub_configs(getattr(config, name, None))


def _take_copy(model: Any) -> None:
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
