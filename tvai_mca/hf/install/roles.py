"""The parts that a model's modules play for us, and the methods that each part wraps.

The wrappers sit on a module's class and act only for modules that hold the role. So no model
refers to itself, and copies and replicas need no care.
"""

import threading
from collections.abc import Callable
from typing import Any

from tvai_mca.hf.compat import CHECK_KEYWORDS, GET_PROCESSORS
from tvai_mca.hf.decoding import generate
from tvai_mca.hf.install.wrap import Stock, shared, wrap
from tvai_mca.hf.runtime import decoder, recurrent, request

_WRAPPERS: dict[str, dict[str, Any]] = {
    # The innermost model that sees token ids. peft calls `forward`, and accelerate replaces it.
    "reader": dict.fromkeys(["__call__", "forward"], shared(request.send_along)),
    "decoder": {"__call__": decoder.run},
    "mixer": {"__call__": recurrent.mix},
    "generator": {
        "generate": generate.generate,
        "prepare_inputs_for_generation": generate.prepare_inputs,
        CHECK_KEYWORDS: generate.check_keywords,
        GET_PROCESSORS: generate.get_processors,
        "__call__": generate.call,
    },
}
_wrapped: set[tuple[type, str]] = set()
_lock = threading.Lock()


class Role:
    """Making one wraps the class if that is still to do, also when a model is unpickled."""

    def __init__(self, cls: Any, name: str) -> None:
        self.cls, self.name = cls, name
        with _lock:
            if (cls, name) not in _wrapped:
                _wrapped.add((cls, name))
                _wrap_class(cls, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Role, (self.cls, self.name)


def assign(module: Any, name: str) -> None:
    if not has_role(module, name):
        setattr(module, f"tvai_{name}", Role(type(module), name))


def has_role(module: Any, name: str) -> bool:
    return f"tvai_{name}" in vars(module)


def _wrap_class(cls: Any, name: str) -> None:
    attribute = f"tvai_{name}"

    def for_holders(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @shared
        def choose(stock: Stock, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            role = getattr(module, attribute, None)
            if role is None or role.cls is not cls:  # a subclass has wrappers of its own
                return stock(module, *args, **kwargs)
            return wrapper(stock, module, *args, **kwargs)

        return choose

    for method, wrapper in _WRAPPERS[name].items():
        wrap(cls, method, for_holders(wrapper))
