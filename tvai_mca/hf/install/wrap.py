"""Wrapping a function of another library."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import skip_code

Stock = Callable[..., Any]


def shared(function: Stock) -> Stock:
    """Let `torch.compile` trace through a function that serves many methods, but never start at it.

    It keeps only eight versions of one function's code, and then compiles nothing that it calls.
    """
    skip_code(function.__code__)
    return function


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(stock, ...)`. A class method stays one."""
    found = inspect.getattr_static(owner, name)
    stock = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(stock)
    @shared
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)
