"""Time candidate tiles on this card, and keep the winners.

A winner must fit with every feature on, pass the parity rule, and beat the shipped tiles by more
than noise. `tvai-mca bench --tune` keeps winners in the user's cache. Run from a clone, this module
also writes them to the shipped table.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import json
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
import triton

from tvai_mca.benchmarks import compiler, timing
from tvai_mca.benchmarks.candidates import TILES, Candidate, Compiled, candidates, compile_apart
from tvai_mca.benchmarks.cases import Case, Workload
from tvai_mca.benchmarks.operator_suites import COLD_BYTES, as_job, in_turns
from tvai_mca.benchmarks.peers import ours
from tvai_mca.checks import first_line
from tvai_mca.kernels import backend, configs, tiles
from tvai_mca.kernels.tiles import Tiles
from tvai_mca.testing.parity import require
from tvai_mca.testing.problems import Problem, Shape

# The suites that a kernel is timed on.
_SUITES = {
    "decode": ("twin",),
    "forward": ("prefill", "mca"),
    "dq": ("training",),
    "dkdv": ("training",),
}
# A short and a long prompt for each head size.
SHAPES = [
    Shape(batch, *heads, length)
    for heads in ((32, 32, 128), (9, 3, 64))
    for batch, length in ((8, 640), (1, 4160))
]
QUICK_SHAPES = [Shape(1, 2, 1, 64, 70)]
_VENDOR_LENGTHS = (16384, 8192, 4096, 2048, 1024)
_LAYERS = 32
_NOISE = 0.02


@dataclasses.dataclass(frozen=True)
class Tuner:
    """On a CPU, it rehearses: it compiles for sm_90, and times the interpreter.

    `quick` tries one candidate beside the shipped tiles, and one short length for cuDNN.
    """

    device: torch.device
    dtype: torch.dtype
    shapes: Sequence[Shape]
    log: TextIO
    quick: bool = False

    def run(self, kernels: Sequence[str] = tuple(TILES), resume: bool = False) -> dict[str, Tiles]:
        """Store each entry's winner as soon as it is known, and return this card's winners."""
        card = configs.gpu(self.device)
        if self.device.type != "cuda" and not backend.INTERPRETED:
            raise ValueError("tuning times the Triton kernels, which needs a GPU")
        if self.dtype == torch.float32 or card.kind == "sm75":
            raise ValueError("only 16-bit kernels on sm_80 and later cards have tiles to tune")
        if max(shape.head_dim for shape in self.shapes) > 256:
            raise ValueError("the kernels take heads of up to 256")
        done = tiles.load_tuned(card.name) if resume else {}
        cases: dict[str, list[Case]] = {}
        for kernel, shape in itertools.product(kernels, self.shapes):
            if (key := card.key(kernel, shape.head_dim)) not in done:
                cases.setdefault(key, []).extend(Case(suite, shape) for suite in _SUITES[kernel])
        for key, fitting in self.compiled(cases, *self._target()):
            if (winner := self._winner(fitting, cases[key])) is None:
                raise ValueError(f"no tiles for {key} both fit and pass; run tvai-mca check")
            if winner.kernel == "forward":
                winner = self._with_vendor(winner, cases[key][0].shape)
            self._say(winner, "kept")
            tiles.save_tuned(card.name, {key: winner.tiles})
        return tiles.load_tuned(card.name)

    def compiled(
        self, cases: Mapping[str, Sequence[Case]], target: str, most_shared: int
    ) -> Iterator[tuple[str, list[Candidate]]]:
        """Each entry's candidates that fit. Later entries compile while earlier ones are timed."""
        pool = concurrent.futures.ThreadPoolExecutor(min(16, os.cpu_count() or 1))
        try:
            futures = {
                key: {
                    candidate: pool.submit(compile_apart, candidate, target, self.dtype, own)
                    for candidate in candidates(key)[: 2 if self.quick else None]
                }
                for key, own in cases.items()
            }
            for key, own in futures.items():
                yield key, [c for c, job in own.items() if self._fits(c, job.result(), most_shared)]
        finally:
            pool.shutdown(cancel_futures=True)

    def _target(self) -> tuple[str, int]:
        """The compiler's name for the card, and the shared memory that one program may use."""
        if self.device.type != "cuda":
            return "sm90", compiler.TARGETS["sm90"]
        driver = triton.runtime.driver.active
        arch = driver.get_current_target().arch
        limits = driver.utils.get_device_properties(driver.get_current_device())
        return arch if torch.version.hip else f"sm{arch}", limits["max_shared_mem"]

    def _fits(self, candidate: Candidate, compiled: Compiled, most_shared: int) -> bool:
        """Spills rule nothing out: the clock tells what they cost."""
        shared_bytes, spills, error = compiled
        if shared_bytes > most_shared:
            error = f"needs {shared_bytes:,} B of shared memory, and there are {most_shared:,}"
        self._say(
            candidate,
            f"dropped: {error}" if error else f"fits in {shared_bytes:,} B, with {spills} spills",
        )
        return error is None

    def _winner(self, fitting: Sequence[Candidate], cases: Sequence[Case]) -> Candidate | None:
        workloads = [Workload(case, self.device, self.dtype) for case in cases]
        costs = {}
        for candidate in fitting:
            try:
                with configs.trying(*candidate):
                    seconds = statistics.geometric_mean(map(self._seconds, workloads))
            except Exception as error:
                self._say(candidate, f"dropped: {first_line(error)}")
                continue
            self._say(candidate, f"{seconds * 1e6:,.1f} µs")
            shipped = candidate == candidates(candidate.key)[0]
            costs[candidate] = seconds * (1 - _NOISE * shipped)
        for candidate in sorted(costs, key=costs.__getitem__):
            hardest = (Problem(*recipe, self.device, self.dtype) for recipe in candidate.hardest())
            if self._passes(candidate, [*hardest, *workloads]):
                return candidate
        return None

    def _seconds(self, workload: Workload) -> float:
        layers = workload.layers(0 if self.quick else COLD_BYTES)
        jobs = [as_job(layer, ours(layer, "triton")) for layer in layers]
        job = in_turns(jobs, itertools.cycle(range(len(jobs))))
        if self.device.type == "cuda":
            return timing.graph_seconds(job)  # which warms up by itself
        job()  # the first call plans, and has the interpreter rewrite the kernel
        return timing.seconds(job, self.device)

    def _passes(self, candidate: Candidate, problems: Sequence[Problem]) -> bool:
        try:
            with configs.trying(*candidate):
                require(parity for problem in problems for parity in problem.check("triton"))
        except Exception as error:
            self._say(candidate, f"dropped: {first_line(error)}")
            return False
        return True

    def _with_vendor(self, winner: Candidate, shape: Shape) -> Candidate:
        """Give cuDNN the prefills from the shortest length at and above which it wins."""
        chosen = winner
        for length in (shape.length,) if self.quick else _VENDOR_LENGTHS:
            rival = winner._replace(tiles=winner.tiles._replace(vendor_from=length))
            prompt = shape._replace(batch=1, length=length)
            if not self._passes(
                rival, [Workload(Case("prefill", prompt), self.device, self.dtype)]
            ):
                break
            own, vendor = (self._prompt_seconds(c, prompt) for c in (winner, rival))
            self._say(rival, f"{own / vendor:.2f}× the speed of our kernel at {length:,} tokens")
            if vendor > own * (1 - _NOISE):
                break
            chosen = rival
        return chosen

    def _prompt_seconds(self, candidate: Candidate, shape: Shape) -> float:
        """A model's layers on a new length, so that cuDNN pays for building its plan."""
        times = []
        with configs.trying(*candidate):
            for extra in range(1, 4):
                case = Case("prefill", shape._replace(length=shape.length + extra))
                job = ours(Workload(case, self.device, self.dtype), "triton")
                times.append(timing.seconds(job, self.device, 1 if self.quick else _LAYERS))
        return statistics.median(times)

    def _say(self, candidate: Candidate, verdict: str) -> None:
        print(f"{candidate.key}: {candidate.tiles}: {verdict}", file=self.log, flush=True)


def ship(winners: Mapping[str, Any], path: Path) -> None:
    """Write the shipped table, with these entries changed."""
    table = {key: own._asdict() for key, own in tiles.SHIPPED.items()} | dict(winners)
    lines = (f'  "{key}": {json.dumps(fields)}' for key, fields in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--target", choices=compiler.TARGETS, help="only list what fits this card")
    source.add_argument("--winners", type=Path, help="ship this file of winners, and time nothing")
    parser.add_argument("--kernels", nargs="+", choices=TILES, default=list(TILES))
    parser.add_argument("--dims", nargs="+", type=int, choices=(64, 128), default=[128, 64])
    parser.add_argument("--output", type=Path, default=tiles.SHIPPED_PATH)
    options = parser.parse_args()
    shapes = [shape for shape in SHAPES if shape.head_dim in options.dims]
    tuner = Tuner(torch.device("cuda"), torch.bfloat16, shapes, sys.stdout)
    if options.target is not None:
        card = configs.Gpu(compiler.kind_of(options.target), 0)
        keys = (card.key(kernel, dim) for kernel in options.kernels for dim in options.dims)
        list(
            tuner.compiled(
                dict.fromkeys(keys, ()), options.target, compiler.TARGETS[options.target]
            )
        )
    elif options.winners is not None:
        if options.winners.name.startswith("interpreter"):
            parser.error("those winners are a rehearsal's; ship only what a card has timed")
        ship(json.loads(options.winners.read_bytes())["tiles"], options.output)
    elif torch.cuda.is_available():
        ship(
            {key: own._asdict() for key, own in tuner.run(options.kernels).items()}, options.output
        )
    else:
        parser.error("there is no GPU here; give --target")


if __name__ == "__main__":
    main()
