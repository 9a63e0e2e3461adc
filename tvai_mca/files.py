"""What every file of results that we write has in common."""

import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

import tvai_mca

_PACKAGES = ("torch", "triton", "transformers")


def write_json(path: Path, value: Any) -> None:
    """Replace the file whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def versions() -> dict[str, str]:
    """Our version, which a clone has even if it is not installed, and those of what we run on."""
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES)
    return {"tvai-mca": tvai_mca.__version__} | {p.name: p.version for p in found if p is not None}
