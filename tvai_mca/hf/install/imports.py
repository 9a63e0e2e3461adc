"""Running our code when another package is imported, whichever of the two comes first."""

import copy
import importlib
import importlib.abc
import importlib.util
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
    """Gives the spec that the other finders give, with a loader of the same type."""

    def __init__(self, name: str, installer: str) -> None:
        self.name, self.installer, self.searching = name, installer, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching or name in sys.modules:
            return None
        self.searching = True  # finders run under the import lock
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = self._installing(spec.loader)
        return spec

    def _installing(self, stock: Any) -> Any:
        def exec_module(module: ModuleType) -> None:
            assert module.__spec__ is not None
            module.__loader__ = module.__spec__.loader = stock
            run(module)
            importlib.import_module(self.installer).install(module)

        loader, run = copy.copy(stock), stock.exec_module  # an archive's modules share one loader
        loader.exec_module = exec_module
        return loader
