"""A CUDA graph, imitated on a CPU: the same operations on the same memory, and no other Python."""

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.waits = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.waits |= torch.Tag.data_dependent_output in function.tags
        self.waits |= function is torch.ops.aten.nonzero.default
        self.operations.append((function, args, kwargs or {}, result))
        return result

    def play(self):
        for function, args, kwargs, result in self.operations:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def as_kernel(function):
    """On a tape, `function` is one operation, which reads its tensors anew at each replay."""

    def run(*args):
        tape = _get_current_dispatch_mode()
        with _disable_current_modes():
            result = function(*args)
        if tape is not None:
            tape.operations.append((function, args, {}, result))
        return result

    return run


def rehearse(job, device):
    with Tape() as tape:
        result = job()
    return result, not tape.waits


def capture(job, device):
    """Recording runs the job, so it stands for the first replay."""
    with Tape() as tape:
        result = job()
    plays = iter([lambda: None])

    def replay():
        next(plays, tape.play)()
        return result

    return replay
