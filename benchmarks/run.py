"""Running suites of cases, and keeping their results in a folder as they come."""

import dataclasses
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch

from tvai_mca.benchmarks import cases, operator_suites, peers, report, timing
from tvai_mca.benchmarks.cases import Case, Workload
from tvai_mca.benchmarks.report import Json
from tvai_mca.checks import first_line
from tvai_mca.files import write_json
from tvai_mca.testing.machine import describe_machine
from tvai_mca.testing.problems import Shape


@dataclasses.dataclass(frozen=True)
class Run:
    """What to time.

    shapes: the operator's; None for the standard cases.
    peers: words, one of which a peer's name must hold; None for every peer.
    minutes: a suite starts no case after this long.
    """

    device: torch.device
    dtype: torch.dtype
    shapes: Sequence[Shape] | None = None
    peers: Sequence[str] | None = None
    backend: str | None = None
    quick: bool = False
    seed: int = 0
    minutes: float = math.inf

    def suites(
        self, names: Sequence[str], folder: Path | None, resume: bool, log: TextIO
    ) -> list[Json]:
        """Time these suites. The folder's file for this device is rewritten after each case."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory meter would log each use
        warnings.filterwarnings("ignore", module="torch")
        peers.require_matches(self.peers, self.device)
        setup: Json = {"format": 1} | describe_machine(self.device, self.dtype, self.backend)
        setup |= {"seed": self.seed, "quick": self.quick, "peers": self.peers}
        stored = {} if folder is None else report.load(folder).get(setup["device"], {})
        for name in stored.keys() & names if resume else ():
            if changed := [key for key in setup if stored[name].get(key) != setup[key]]:
                raise ValueError(f"{folder} holds a run with other {', '.join(changed)}")
        setup["ceilings"] = timing.ceilings(self.device, self.dtype, self.quick)
        print(report.heading(setup), file=log, flush=True)

        for name in names:
            result: Json = setup | {"suite": name, "cases": {}}
            result = stored[name] = stored.get(name, result) if resume else result
            jobs, deadline = self._jobs(name), time.monotonic() + 60 * self.minutes
            result["skipped"] = [
                label for label in jobs if report.failed(result["cases"].get(label))
            ]
            while result["skipped"] and time.monotonic() < deadline:
                label = result["skipped"].pop(0)
                result["cases"][label] = case = _attempt(jobs[label])
                print(f"\n{name}: {label}\n{report.details(case, result)}", file=log, flush=True)
                if folder is not None:
                    write_json(report.path(folder, setup["device"], "json"), [*stored.values()])
            if len(result["cases"]) > 1 or result["skipped"]:
                print(f"\n{name}\n{report.summary(result)}", file=log, flush=True)
        if folder is not None:
            report.plot(stored.values(), report.path(folder, setup["device"], "png"))
        return [stored[name] for name in names]

    def _jobs(self, suite: str) -> dict[str, Callable[[], Json]]:
        if suite in cases.MODEL_SUITES:
            from tvai_mca.benchmarks import generate_suites  # which imports transformers

            run = functools.partial(
                generate_suites.run_case, device=self.device, quick=self.quick, backend=self.backend
            )
            chosen: Sequence[Any] = generate_suites.cases(suite, self.device, self.quick)
            return {str(case): functools.partial(run, case) for case in chosen}
        if self.shapes is not None:
            chosen = [Case(suite, shape) for shape in self.shapes]
        elif self.quick:
            chosen = [Case.of(suite, "smolvlm", 1, 19)]
        else:
            chosen = cases.standard_cases(suite, self.device, self.seed)
        return {str(case): functools.partial(self._operator_case, case) for case in chosen}

    def _operator_case(self, case: Case) -> Json:
        contenders = peers.contenders(case.suite, self.device, self.backend)
        kept = {
            name: contender
            for name, contender in contenders.items()
            if name == "ours"
            or (peers.matches(self.peers, name) and not (self.quick and "flex" in name))
        }
        cold_bytes = operator_suites.COLD_BYTES // (64 if self.quick else 1)
        return operator_suites.run_case(Workload(case, self.device, self.dtype), kept, cold_bytes)


def _attempt(job: Callable[[], Json]) -> Json:
    """One case that cannot be set up, for want of memory or of a model, does not end the run."""
    try:
        return job()
    except (OSError, RuntimeError) as error:
        return {"contenders": {"ours": {"role": "ours", "error": first_line(error)}}}
