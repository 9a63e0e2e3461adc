"""The options of `check` and `bench`: the two commands that take a shape."""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any, TextIO

import torch

from tvai_mca.benchmarks.cases import MODEL_SUITES, SUITES
from tvai_mca.files import write_json
from tvai_mca.ops import BACKENDS
from tvai_mca.testing.problems import Shape

CHECK_SHAPE, BENCH_SHAPE = Shape(2, 8, 2, 128, 640), Shape(1, 32, 32, 128, 640)
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_STDOUT = Path("-")


def check_options(parser: argparse.ArgumentParser) -> None:
    _shared_options(parser, CHECK_SHAPE)
    parser.add_argument("--model", help="check this model instead: a name or a folder")


def bench_options(parser: argparse.ArgumentParser) -> None:
    _shared_options(parser, BENCH_SHAPE)
    add = parser.add_argument
    add("--suites", nargs="+", choices=(*SUITES, *MODEL_SUITES), help="default: the operator's")
    add("--peers", nargs="*", metavar="WORD", help="only peers with such a word in their name")
    add("--output", type=Path, metavar="FOLDER", help="write the results and their plot here")
    add("--resume", action="store_true", help="keep the cases or the winners that are stored")
    add("--all", action="store_true", help="every suite, on the standard shapes")
    add("--quick", action="store_true", help="one small case a suite, and no compiled peers")
    add("--seed", type=int, default=0, help="draws the last of the standard shapes")
    add("--minutes", type=float, default=7, help="a suite starts no case after this; default: 7")
    add("--tune", action="store_true", help="find and keep the fastest tiles for this card")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _shared_options(parser: argparse.ArgumentParser, default: Shape) -> None:
    add = parser.add_argument_group(f"shape (default: {default})").add_argument
    add("--batch", type=positive, nargs="+")
    add("--heads", type=positive, help="query heads")
    add("--kv-heads", type=positive, help="key heads; with --heads alone, as many")
    add("--head-dim", type=positive)
    add("--length", type=positive, nargs="+", help="tokens, cached ones included")
    add = parser.add_argument
    add(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=_DTYPES.values(),
        help="default: bfloat16 on a GPU that has it, float16 on another, float32 on a CPU",
    )
    add("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    add("--backend", choices=BACKENDS, help="default: the one that `attention` picks")
    add("--json", nargs="?", const=_STDOUT, type=Path, metavar="FILE", help="default: print it")


def given_shapes(options: argparse.Namespace, default: Shape) -> list[Shape] | None:
    """Each batch size at each length, or None if no option names a part of the shape."""
    if all(getattr(options, name) is None for name in Shape._fields):
        return None
    heads = options.heads or default.heads
    kv_heads = options.kv_heads or options.heads or default.kv_heads
    if heads % kv_heads:
        raise ValueError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    sizes = itertools.product(options.batch or [default.batch], options.length or [default.length])
    dim = options.head_dim or default.head_dim
    return [Shape(batch, heads, kv_heads, dim, length) for batch, length in sizes]


def place(options: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    """The device, which becomes the current one, and the dtype."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = [*gpus, *["cuda"] * bool(gpus), "cpu"]
    if options.device not in (None, *names):
        raise ValueError(f"--device must be one of {', '.join(names)}; got {options.device!r}")
    device, dtype = torch.device(options.device or names[0]), "float32"
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
    return device, getattr(torch, options.dtype or dtype)


def text_stream(options: argparse.Namespace) -> TextIO:
    """Where tables go: out of the way of JSON that is printed."""
    return sys.stderr if options.json == _STDOUT else sys.stdout


def give_json(options: argparse.Namespace, value: Any) -> None:
    if options.json == _STDOUT:
        print(json.dumps(value, indent=1))
    elif options.json is not None:
        write_json(options.json, value)
