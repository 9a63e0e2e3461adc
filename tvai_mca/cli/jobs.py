"""What `caption`, `eval` and `tune` share: the engine across processes, and how it samples."""

import datetime
import os
from argparse import Namespace

import torch
from accelerate import PartialState

from tvai_mca.cli.model import given_device, given_settings, open_model
from tvai_mca.eval.engine import Sampling
from tvai_mca.eval.records import Record
from tvai_mca.eval.transformers_engine import TransformersEngine
from tvai_mca.eval.vllm_engine import VllmEngine

_PATIENCE = datetime.timedelta(days=1)  # for a process that has finished its share early


def open_engine(options: Namespace, began: Record | None) -> TransformersEngine:
    """Load the model on this process's device."""
    dtype, device = _dtype(options, began), process_device(options)
    if dtype == "auto" and PartialState().num_processes > 1 and device.type == "cpu":
        dtype = "float32"  # each process would time its own choice
    return TransformersEngine(open_model(options.model, dtype, device, options.tiles))


def open_vllm(options: Namespace, began: Record | None) -> VllmEngine:
    if options.device is not None or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            "vLLM finds its own devices. In place of --device or a launcher, set "
            "CUDA_VISIBLE_DEVICES, or tensor_parallel_size in --engine-options."
        )
    if (options.num_beams or 1) > 1:
        raise ValueError("--num-beams needs --engine transformers")
    changes = {"preset": options.preset, **given_settings(options)}
    keywords = {"dtype": _dtype(options, began)} | (options.engine_options or {})
    try:
        return VllmEngine(options.model, options.tiles, changes, keywords)
    except (TypeError, RuntimeError) as error:  # an unknown keyword, or an engine that died
        raise OSError(f"cannot start vLLM on {options.model}: {error}") from None


def _dtype(options: Namespace, began: Record | None) -> str:
    """A resumed run keeps the one that it began with."""
    return began.text("dtype") if began and options.dtype == "auto" else options.dtype


def process_device(options: Namespace) -> torch.device:
    """Join the other processes, if a launcher has started any."""
    device = given_device(options)
    state = PartialState(cpu=device.type == "cpu", timeout=_PATIENCE)
    if state.num_processes == 1:
        return device
    if device.index is not None:
        raise ValueError(f"each process has its own device, so leave out --device {device}")
    return state.device


def given_sampling(options: Namespace) -> Sampling:
    given = {name: x for name in Sampling._fields if (x := getattr(options, name)) is not None}
    sampling = Sampling(**given)
    if not sampling.temperature and (unused := given.keys() & {"top_k", "top_p", "min_p"}):
        raise ValueError(f"--{min(unused).replace('_', '-')} needs a --temperature above 0")
    if sampling.temperature and sampling.num_beams > 1:
        raise ValueError("beam search does not sample; give --num-beams or --temperature")
    return sampling
