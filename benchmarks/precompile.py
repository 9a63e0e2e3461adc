"""Compile for the operator's standard cases on every core, so that timing them waits for less."""

import concurrent.futures
import contextlib
import multiprocessing
import os

import torch

from tvai_mca.benchmarks import peers
from tvai_mca.benchmarks.cases import SUITES, Case, Workload, standard_cases
from tvai_mca.benchmarks.operator_suites import as_job

_MOST_PROCESSES = 16


def compile_case(case: Case) -> None:
    """Run once whatever compiles. Triton and PyTorch keep the results on disk."""
    device = torch.device("cuda")
    torch.compiler.reset()
    workload = Workload(case, device, torch.bfloat16)
    for name, contender in peers.contenders(case.suite, device, None).items():
        if "ours" in name or "flex" in name:
            with contextlib.suppress(Exception):  # the benchmark meets it again, and reports it
                own = contender.arrange(workload)
                as_job(own, contender.prepare(own))()
    torch.cuda.empty_cache()


def main() -> None:
    if not torch.cuda.is_available():
        print("There is no GPU to compile for.")
        return
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    cases = [case for suite in SUITES for case in standard_cases(suite, torch.device("cuda"), 0)]
    workers, spawn = min(_MOST_PROCESSES, os.cpu_count() or 1), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
        list(pool.map(compile_case, reversed(cases)))  # training takes longest


if __name__ == "__main__":
    main()
