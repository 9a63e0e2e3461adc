"""`tvai-mca caption` beside a plain loop over transformers' `pipeline`, and its peak memory.

python -m benchmarks.captioning speed PHOTOS
python -m benchmarks.captioning memory PHOTOS --model TINY_MODEL --max-new-tokens 4
"""

import argparse
import contextlib
import functools
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

from tvai_mca import cli
from tvai_mca.benchmarks.generate_suites import SMOLVLM
from tvai_mca.eval.captions import PROMPT
from tvai_mca.eval.picture_folders import find_pictures


def plain_loop(photos: Sequence[Path], options: argparse.Namespace) -> list[str]:
    """What a user would write: the stock model, and one photo at a time."""
    place = {"dtype": options.dtype, "device": options.device}
    pipe = transformers.pipeline("image-text-to-text", options.model, **place)
    pipe.processor.image_processor.do_image_splitting = False
    how = {"max_new_tokens": options.max_new_tokens, "do_sample": False}
    captions = []
    for photo in photos:
        content = [{"type": "image", "path": str(photo)}, {"type": "text", "text": options.prompt}]
        chat = [{"role": "user", "content": content}]
        (output,) = pipe(text=chat, return_full_text=False, generate_kwargs=how)
        captions.append(output["generated_text"])
    return captions


def ours(preset: str, photos: Sequence[Path], options: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        output = Path(folder, "captions.jsonl")
        if cli.main([*_command(photos, output, options), "--preset", preset]):
            raise SystemExit(1)
        return [json.loads(line)["caption"] for line in output.read_bytes().splitlines()]


def speed(photos: Sequence[Path], options: argparse.Namespace) -> None:
    """Whole jobs in turns, each loading its model. One CPU thread is timed by the CPU's clock."""
    alone = options.device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    jobs: dict[str, Callable[..., list[str]]] = {"loop over pipeline": plain_loop}
    jobs |= {f"caption --preset {name}": functools.partial(ours, name) for name in options.presets}
    warm_up = argparse.Namespace(**vars(options) | {"max_new_tokens": 2})
    for job in list(jobs.values())[:2]:
        job(photos[:1], warm_up)
    rates: dict[str, list[float]] = {name: [] for name in jobs}
    words = {}
    for _ in range(options.rounds):
        for name, job in jobs.items():
            start, captions = clock(), job(photos, options)
            rates[name].append(len(photos) / (clock() - start))
            words[name] = statistics.mean(len(caption.split()) for caption in captions)
    base = statistics.median(rates["loop over pipeline"])
    for name, own in rates.items():
        rate = statistics.median(own)
        print(f"{name:32} {rate:6.3f} photos/s {rate / base:5.2f}× {words[name]:5.0f} words each")


def memory(photos: Sequence[Path], options: argparse.Namespace) -> None:
    """The peak of a new process, on copies of the first photo. It needs Linux."""
    for count in (100, 10_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            first = Path(shutil.copy(photos[0], folder / f"0{photos[0].suffix}"))
            for n in range(1, count):
                os.link(first, first.with_stem(str(n)))
            command = _command([folder], folder / "captions.jsonl", options)
            with subprocess.Popen([sys.executable, "-m", "tvai_mca.cli", *command]) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(1)
            seconds = usage.ru_utime + usage.ru_stime
            print(f"{count} files: {usage.ru_maxrss / 1024:.0f} MiB, {seconds:.1f} s of CPU time")


def _command(places: Sequence[Path], output: Path, options: argparse.Namespace) -> list[str]:
    names = "model", "dtype", "device", "prompt", "max_new_tokens"
    shared = [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in names]
    return ["caption", *map(str, places), f"--output={output}", *shared]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--presets", nargs="+", default=["off", "generic"])
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    options = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    photos = find_pictures([options.folder], ()).pictures[: options.photos]
    (speed if options.what == "speed" else memory)(photos, options)


if __name__ == "__main__":
    main()
