"""Sweep tile configurations, and write the table that the kernels read.

Candidates are compiled in parallel, and dropped if they overflow shared memory, spill in a loop or
serialise wgmma. With a GPU, the rest are checked and timed, and the fastest is written. Without
one they are listed by instruction count, and an entry changes only if it was itself dropped.
"""

import argparse
import concurrent.futures
import itertools
import json
import math
import multiprocessing
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from tvai_mca.benchmarks import compiler, timing
from tvai_mca.benchmarks.cases import Case, Problem
from tvai_mca.benchmarks.operator_suites import as_job, check
from tvai_mca.benchmarks.peers import ours
from tvai_mca.kernels import configs
from tvai_mca.kernels.configs import Tiles

# block_m, block_n, warps and stages.
_SPACE = {
    "forward": ((64, 128), (32, 64, 128), (4, 8), (2, 3)),
    "decode": ((16,), (32, 64, 128), (4, 8), (2, 3, 4)),
    "dq": ((64, 128), (32, 64, 128), (4, 8), (2, 3)),
    "dkdv": ((16, 32, 64), (64, 128), (4, 8), (2, 3)),
}
# A short and a long case for each kernel: suite, batch and the image's side.
_CASES = {
    "forward": (("mca", 8, 24), ("prefill", 1, 64)),
    "decode": (("twin", 1, 24), ("twin", 16, 48)),
    "dq": (("training", 8, 24), ("training", 1, 64)),
}
_CASES["dkdv"] = _CASES["dq"]
_MODELS = {64: "smolvlm", 128: "llava"}


def candidates(key: str) -> list[Tiles]:
    kind, kernel, _ = key.split()
    tma = (False, True) if (kind, kernel) == ("sm90", "forward") else (False,)
    drawn = (Tiles(*fields) for fields in itertools.product(*_SPACE[kernel], tma))
    return list(dict.fromkeys([configs.TABLE[key], *drawn]))


def static_cost(target: str, key: str, tiles: Tiles, cases: Sequence[Case]) -> float | str:
    """Issued instructions per score in the shortest loop, or why the candidate is dropped."""
    kernel, before = key.split()[1], configs.TABLE[key]
    configs.set_tiles(key, tiles)
    try:
        with compiler.compile_only(target) as compiled:
            for case in cases:
                problem = Problem(case, torch.device("cpu"), torch.bfloat16, blank=True)
                as_job(problem, ours(problem, "triton"))()
    except Exception as error:  # some tiles are beyond the compiler
        return type(error).__name__
    finally:
        configs.set_tiles(key, before)
    reports = [compiler.inspect(k) for k in set(compiled) if k.name == f"{kernel}_kernel"]
    loops = [loop for report in reports for loop in report.loops]
    if any(report.shared_bytes > compiler.TARGETS[target] for report in reports):
        return "shared memory"
    if any(loop.spills for loop in loops) or any(report.serialised for report in reports):
        return "spills" if any(loop.spills for loop in loops) else "wgmma serialised"
    shortest = min((loop.instructions for loop in loops), default=0)
    return shortest * tiles.warps / (tiles.block_m * tiles.block_n)


def measured_cost(key: str, tiles: Tiles, problems: Sequence[Problem]) -> float | str:
    """The geometric mean of the cases' times in microseconds, or why the candidate is dropped."""
    before, times = configs.TABLE[key], []
    configs.set_tiles(key, tiles)
    try:
        for problem in problems:
            job = as_job(problem, ours(problem, "triton"))
            check(problem, job())
            gpu = problem.device.type == "cuda"
            times.append(timing.graph_seconds(job) if gpu else timing.seconds(job, problem.device))
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:80]
    finally:
        configs.set_tiles(key, before)
    return 1e6 * math.prod(times) ** (1 / len(times))


def write_table(path: Path) -> None:
    lines = (f'  "{key}": {json.dumps(tiles._asdict())}' for key, tiles in configs.TABLE.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _sweep(pool: concurrent.futures.Executor, target: str, key: str, on_gpu: bool) -> Tiles:
    _, kernel, dim = key.split()
    cases = [Case(suite, _MODELS[int(dim)], batch, side) for suite, batch, side in _CASES[kernel]]
    futures = {t: pool.submit(static_cost, target, key, t, cases) for t in candidates(key)}
    costs = {tiles: future.result() for tiles, future in futures.items()}
    if on_gpu:
        problems = [Problem(case, torch.device("cuda"), torch.bfloat16) for case in cases]
        for tiles, cost in costs.items():
            costs[tiles] = cost if isinstance(cost, str) else measured_cost(key, tiles, problems)
    kept = {tiles: cost for tiles, cost in costs.items() if not isinstance(cost, str)}
    unit, current = "µs" if on_gpu else "instructions per score", configs.TABLE[key]
    for tiles, cost in costs.items():
        print(key, tiles, cost if isinstance(cost, str) else f"{cost:.3f} {unit}", flush=True)
    keep_current = not kept or (current in kept and not on_gpu)
    return current if keep_current else min(kept, key=kept.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("--target", choices=compiler.TARGETS, help="prune for this card; no timing")
    parser.add_argument("--kernels", nargs="+", choices=_SPACE, default=list(_SPACE))
    parser.add_argument("--dims", nargs="+", type=int, choices=_MODELS, default=[128, 64])
    parser.add_argument("--output", type=Path, default=configs.TABLE_PATH)
    options = parser.parse_args()
    on_gpu = options.target is None
    if on_gpu and (not torch.cuda.is_available() or torch.version.hip):
        parser.error("there is no NVIDIA GPU here; give --target")
    target = options.target or "sm{}{}".format(*torch.cuda.get_device_capability())
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(min(16, os.cpu_count() or 1), context) as pool:
        for dim, kernel in itertools.product(options.dims, options.kernels):
            key = f"{compiler.kind_of(target)} {kernel} {dim}"
            configs.set_tiles(key, _sweep(pool, target, key, on_gpu))
            print(f"{key}: chose {configs.TABLE[key]}\n")
            write_table(options.output)


if __name__ == "__main__":
    main()
