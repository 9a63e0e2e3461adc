"""Argument checks whose errors name the argument."""

from typing import Literal

import torch
from torch import Tensor

Mode = Literal["eager", "compile", "capture"]

_KINDS = {
    "integer": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    "floating-point": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "boolean": (torch.bool,),
}


def execution_mode(device: torch.device) -> Mode:
    """Say whether operations run now, are traced without values, or go into a CUDA graph."""
    if torch.compiler.is_compiling() or device.type == "meta":
        return "compile"
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "capture"
    return "eager"


def first_line(error: BaseException) -> str:
    """An error in few enough words for a table."""
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])[:120]}"


def check_tensor(name: str, value: object, kind: str, axes: tuple[str, ...]) -> None:
    """Require a tensor of this kind of dtype, with one dimension per name in `axes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in _KINDS[kind]:
        raise TypeError(f"{name} must have a {kind} dtype; got {value.dtype}")
    if value.ndim != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}); got {tuple(value.shape)}")


def check_device(name: str, value: Tensor, other: str, device: torch.device) -> None:
    """Require `value` on the device of the argument called `other`."""
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but {other} is on {device}")


def check_values(holds: Tensor, message: str) -> None:
    """Require `holds` everywhere. In a graph, where the host cannot look, assert on the device."""
    if execution_mode(holds.device) != "eager":
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)
