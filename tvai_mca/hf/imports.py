"""Running our code when another package is imported, whichever of the two comes first."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, installer: str) -> None:
    """Call `install(module)` of the module named `installer`, once module `name` has run."""
    if sys.modules.get(name) is not None:
        importlib.import_module(installer).install(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, installer))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, installer: str) -> None:
        self.name, self.installer = name, installer

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.installer)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, stock: importlib.abc.Loader, installer: str) -> None:
        self.stock, self.installer = stock, installer

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.stock
        self.stock.exec_module(module)
        importlib.import_module(self.installer).install(module)
