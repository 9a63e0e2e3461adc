"""What `eval` and `tune` share: the model across processes, and the job that asks it."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from accelerate import PartialState

from tvai_mca.cli.model import load
from tvai_mca.eval.assistant import Assistant, default_device
from tvai_mca.eval.results import Results, stored_run
from tvai_mca.eval.runner import Job
from tvai_mca.method.settings import Settings


def load_for(options: Namespace, folder: Path) -> tuple[Assistant, Settings]:
    """Load the model on this process's device. A resumed run keeps the dtype that it began with."""
    if (began := stored_run(folder)) and options.dtype == "auto":
        options.dtype = began.text("dtype")
    state = PartialState(cpu=default_device().type == "cpu")
    if options.dtype == "auto" and state.num_processes > 1 and state.device.type == "cpu":
        options.dtype = "float32"  # each process would time its own choice
    return load(options, state.device)


def make_job(
    options: Namespace, assistant: Assistant, results: Results, field: str, **run: Any
) -> Job:
    dtype = str(assistant.dtype).removeprefix("torch.")
    run |= {"model": options.model, "dtype": dtype, "tiles": options.tiles}
    run["weights"] = assistant.fingerprint()
    return Job(assistant, results, field, run, options.max_new_tokens, options.batch_size)
