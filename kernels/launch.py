"""Launching a kernel again without Triton's dispatch, which costs more than a decode kernel runs.

Calls with the same key below are calls for which Triton would pick the same compiled kernel. That
holds because every loose integer argument is in the kernel's `do_not_specialize`.
"""

from typing import Any

from torch import Tensor

from tvai_mca.kernels.configs import Spec
from tvai_mca.kernels.memory import Strided
from tvai_mca.kernels.tables import Paging, Strides
from tvai_mca.kernels.tiles import Tiles
from tvai_mca.plan import Plan

# Strides change with the length, so keys keep coming while the kernels stay the same.
_MOST_KEYS = 4096
_KNOWN_BY_TYPE = {type(None), int, float}  # the commonest arguments
_compiled: dict[tuple[Any, ...], tuple[Any, Spec]] = {}


def launch(kernel: Any, grid: tuple[int, ...], spec: Spec, tiles: Tiles, *args: Any) -> None:
    """Run `kernel[grid](*args, spec)` on the current device, which is that of `args[0]`."""
    key: list[Any] = [kernel.fn, id(spec), args[0].data.get_device()]
    for x in args:
        kind = type(x)
        if kind in _KNOWN_BY_TYPE:
            key.append(kind)
        elif kind is Strided:
            data, batch, head, token, dim = x
            key += data.dtype, data.data_ptr() & 15, batch, head, token.value, dim
        elif kind is Plan:
            key += [None if t is None else (t.dtype, t.data_ptr() & 15) for t in x]
        elif kind is Paging:
            key += *(table.data_ptr() & 15 for table in x[:3]), x.stride
        elif kind is Strides:
            key += x
        elif isinstance(x, Tensor):
            key += x.dtype, x.data_ptr() & 15
        else:
            key.append(kind)
    frozen = tuple(key)
    if (known := _compiled.get(frozen)) is not None:
        known[0][(*grid, 1, 1)](*args, spec)
        return
    compiled = kernel[grid](*args, spec, **tiles.options())
    if compiled is not None:  # the interpreter compiles nothing
        if len(_compiled) >= _MOST_KEYS:
            _compiled.clear()
        _compiled[frozen] = compiled, spec  # keeps the id taken
