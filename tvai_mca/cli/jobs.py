"""What `caption`, `eval` and `tune` share: the engine across processes, and how it samples."""

import datetime
from argparse import Namespace

import torch
from accelerate import PartialState

from tvai_mca.cli.model import given_device, open_model
from tvai_mca.eval.engine import Sampling
from tvai_mca.eval.records import Record
from tvai_mca.eval.transformers_engine import TransformersEngine

_PATIENCE = datetime.timedelta(days=1)  # for a process that has finished its share early


def open_engine(options: Namespace, began: Record | None) -> TransformersEngine:
    """Load the model on this process's device. A resumed run keeps the dtype that it began with."""
    dtype = began.text("dtype") if began and options.dtype == "auto" else options.dtype
    device = process_device(options)
    if dtype == "auto" and PartialState().num_processes > 1 and device.type == "cpu":
        dtype = "float32"  # each process would time its own choice
    return TransformersEngine(open_model(options.model, dtype, device, options.tiles))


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
