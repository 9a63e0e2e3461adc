"""Wrapping a function of another library."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Stock = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(stock, ...)`. A class method stays one."""
    found = inspect.getattr_static(owner, name)
    stock = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)
