"""Time tvai_mca beside its peers, on whichever device is here."""

import argparse
import functools
import json
import os
import platform
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from tvai_mca.benchmarks import cases, generate_suites, operator_suites, peers, report, timing
from tvai_mca.eval.results import versions, write_json

SUITES = (*cases.SUITES, *generate_suites.SUITES)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def jobs(
    suite: str, options: argparse.Namespace, device: torch.device, dtype: torch.dtype
) -> dict[str, Callable[[], dict[str, Any]]]:
    if suite in generate_suites.SUITES:
        return {
            str(case): functools.partial(generate_suites.run_case, case, device, options.quick)
            for case in generate_suites.cases(suite, device, options.quick)
        }

    def run(case: cases.Case) -> dict[str, Any]:
        contenders = peers.contenders(suite, device, options.quick)
        return operator_suites.run_case(cases.Problem(case, device, dtype), contenders)

    chosen = cases.cases(suite, device, options.quick, options.seed)
    return {str(case): functools.partial(run, case) for case in chosen}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument(
        "--quick", action="store_true", help="one small case a suite, no compiled peers"
    )
    parser.add_argument("--seed", type=int, default=0, help="draws the extra shapes")
    parser.add_argument("--dtype", help="of the operator; default: bfloat16 on a GPU, else float32")
    parser.add_argument(
        "--minutes", type=float, default=7, help="a suite starts no case after this"
    )
    parser.add_argument(
        "--output", type=Path, help="default: benchmarks/results; none with --quick"
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the cases already in the folder"
    )
    options = parser.parse_args()
    folder = options.output or (None if options.quick else report.RESULTS)
    transformers.logging.set_verbosity_error()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory meter would log each use
    warnings.filterwarnings("ignore", module="torch")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype_name = options.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    dtype, name = getattr(torch, dtype_name), device_name(device)
    header = {"format": 1, "device": name, "versions": versions(), "dtype": dtype_name}
    header |= {"seed": options.seed, "ceilings": timing.ceilings(device, dtype, options.quick)}
    print(report.heading(header), flush=True)
    failed = False
    for suite in options.suites:
        result: dict[str, Any] = header | {"suite": suite, "cases": {}, "skipped": []}
        path = folder and folder / f"{report.slug(name)}-{suite}.json"
        if options.resume and path and path.exists():
            result["cases"] = json.loads(path.read_bytes())["cases"]
        deadline = time.monotonic() + 60 * options.minutes
        for label, job in jobs(suite, options, device, dtype).items():
            if label in result["cases"]:
                continue
            if time.monotonic() > deadline:
                result["skipped"].append(label)
            else:
                result["cases"][label] = case = job()
                failed |= "error" in case["contenders"]["ours"]
                print(f"\n{suite}: {label}\n{report.details(case, header)}", flush=True)
            if path is not None:
                write_json(path, result)
        print(f"\n{report.summary(result)}", flush=True)
    if folder is not None:
        report.plot(report.load(folder)[name], folder / f"{report.slug(name)}.png")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
