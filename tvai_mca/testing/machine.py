"""What a check or a timing ran on."""

import platform
import re
from pathlib import Path
from typing import Any

import torch

from tvai_mca.files import versions
from tvai_mca.ops import choose_backend


def describe_machine(
    device: torch.device, dtype: torch.dtype, backend: str | None
) -> dict[str, Any]:
    return {
        "device": device_name(device),
        "versions": versions(),
        "dtype": str(dtype).removeprefix("torch."),
        "backend": choose_backend(backend, device),
    }


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def one_line(machine: dict[str, Any]) -> str:
    """`describe_machine` as a sentence."""
    packages = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    backend = f" on the {machine['backend']} backend" if "backend" in machine else ""
    return f"{machine['device']}; {packages}; {machine['dtype']}{backend}."
