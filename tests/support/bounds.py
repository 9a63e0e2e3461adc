"""Make Triton's interpreter refuse an access outside the kernel's tensor arguments."""

import numpy as np
import torch
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, TensorDescriptor):
        yield value.base
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def extent(tensor):
    """The bytes from a view's first element to its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def check_bounds():
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    to_host, load, store = (
        executor._init_args_hst,
        builder.create_masked_load,
        builder.create_masked_store,
    )
    allowed = []

    def remember(self, args, kwargs):
        args, kwargs = to_host(self, args, kwargs)
        allowed[:] = [extent(t) for t in tensors_in([args, list(kwargs.values())]) if t.numel()]
        return args, kwargs

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = used.min(), used.max()
            if not any(start <= low and high < stop for start, stop in allowed):
                raise IndexError("the kernel reached outside its tensors")

    def checked_load(self, pointers, mask, *args, **kwargs):
        check(pointers, mask)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        check(pointers, mask)
        return store(self, pointers, value, mask, *args, **kwargs)

    executor._init_args_hst = remember
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
