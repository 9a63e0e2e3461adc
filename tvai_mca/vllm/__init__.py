"""The vLLM plug-in. Nothing here imports vLLM before the program does."""

import importlib.metadata
import os
from typing import Any

from tvai_mca.hf.install.imports import when_imported
from tvai_mca.method.presets import Preset
from tvai_mca.method.settings import UNSTORED, Settings

__all__ = ["engine_options"]

# vLLM's scheduler and runner are not public, and change from one minor release to the next.
RELEASE = "0.36"
KEY = "tvai_mca"
WORKER = "tvai_mca.vllm.worker.Worker"


def engine_options(*, preset: Preset | None = None, **settings: Any) -> dict[str, Any]:
    """The keywords that make `vllm.LLM` or `vllm.EngineArgs` run TVAI and MCA.

    It takes what `tvai_mca.configure` takes. Those become the settings of every request that does
    not bring its own.
    """
    require_release()
    stored = UNSTORED | Settings(**settings).to_json()
    changes = {name: stored[name] for name in settings}
    changes["preset"] = None if preset is None else os.fspath(preset)
    return {"worker_cls": WORKER, "additional_config": {KEY: {"changes": changes}}}


def require_release() -> None:
    try:
        found = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        found = "no vLLM"
    if not found.startswith(f"{RELEASE}."):
        raise ImportError(
            f"tvai_mca serves with vLLM {RELEASE}, and found {found}. Install the `vllm` extra: "
            "pip install '.[vllm]'"
        )


def register() -> None:
    """vLLM calls this in each of its processes. Importing the package is all that it takes."""


when_imported("vllm.engine.arg_utils", "tvai_mca.vllm.startup")
