"""What every file that we write has in common."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import tvai_mca

_PACKAGES = ("torch", "triton", "transformers")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False))


def write_object(path: Path, fields: Mapping[str, Any]) -> None:
    """JSON with one line for each field, so that a table does not bury the others."""
    lines = (" " + json.dumps({key: x}, ensure_ascii=False)[1:-1] for key, x in fields.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(f"{text}\n".encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace the file whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def versions() -> dict[str, str]:
    """Our version, which a clone has even if it is not installed, and those of what we run on."""
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES)
    return {"tvai-mca": tvai_mca.__version__} | {p.name: p.version for p in found if p is not None}


def fingerprint(model: Any) -> str:
    """A hash of some values of every weight, which tells one training run from another."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: weight.numel() // 251 + 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
