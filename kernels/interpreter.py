"""Repairs to Triton's interpreter, without which `TRITON_INTERPRET=1` is wrong or slow.

This is the only module of the package that touches Triton's private API.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def repair() -> None:
    _repair_bfloat16()
    _repair_loop_bounds()
    _patch_once_a_launch()
    _skip_overflow_checks()


def _repair_bfloat16() -> None:
    """The interpreter multiplies bfloat16 bit patterns as integers, and narrows by truncation."""
    builder = interpreter.InterpreterBuilder
    stock_dot, stock_cast = builder.create_dot, builder.cast_impl

    def cast(self: Any, source: Any, target: Any) -> Any:
        route = source.dtype.scalar, target.scalar
        if route == (tl.bfloat16, tl.float32):
            data = torch.tensor(source.data).view(torch.bfloat16).float()
        elif route == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16)
        else:
            return stock_cast(self, source, target)
        return interpreter.TensorHandle(data.numpy(), target.scalar)

    def dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.bfloat16:
            a, b = cast(self, a, tl.float32), cast(self, b, tl.float32)
        return stock_dot(self, a, b, *rest)

    builder.create_dot, builder.cast_impl = dot, cast


def _repair_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array for `range`, which NumPy 2.4 refuses."""
    stock_patch = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(np.ravel(self.handle.data)[0]))

    interpreter._patch_lang_tensor = patch


def _patch_once_a_launch() -> None:
    """The interpreter spends half its time patching `tl` again at each call of a helper."""
    stock_launch = interpreter.GridExecutor.__call__
    patch = functools.cache(interpreter._patch_lang)

    def launch(self: Any, *args: Any, **options: Any) -> None:
        patch.cache_clear()  # the last launch has undone its patches
        stock_launch(self, *args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch


def _skip_overflow_checks() -> None:
    """The interpreter repeats integer arithmetic in 64 bits, for assertions that it never makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
