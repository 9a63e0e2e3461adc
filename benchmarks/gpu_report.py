"""All that a few minutes on a card can tell, in one folder: tests, tuning, then benchmarks.

Each stage is a process of its own, which stores its results as they come and is stopped when its
share of the time is up. Time that is left goes to the stages that were stopped, and so does the
next run on the same folder. Nothing here needs a network. Without a GPU, it is a rehearsal.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from tvai_mca.benchmarks import report
from tvai_mca.files import versions, write_json
from tvai_mca.testing.machine import device_name

ROOT = Path(__file__).resolve().parents[1]
# In the order of their worth, with their shares of the time.
SHARES = {
    "tests": 11,
    "tuning": 11,
    "generate": 9,
    "compiling": 7,
    "twin": 6,
    "prefill": 5,
    "mca": 6,
    "serving": 6,
    "decode": 3,
    "training": 3,
}
# Starting Python and writing the report take about this long, and a stage needs at least as much.
_OVERHEAD_SECONDS = 10
_SERVING = "serving.md"


class Stage(NamedTuple):
    """A command, which goes on where it stopped when it is run again."""

    command: list[str]
    share: float
    environment: dict[str, str]


def stages(folder: Path, gpu: bool, quick: bool) -> dict[str, Stage]:
    bench = [sys.executable, "-m", "tvai_mca.cli", "bench", "--resume", *["--quick"] * quick]
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-o", "addopts="]
    tests += ["-p", "tests.support.ledger", f"--ledger={folder / 'tests.jsonl'}", "tests"]
    if importlib.util.find_spec("xdist") is not None:  # they spend most of their time compiling
        tests += ["-n", str(min(12, os.cpu_count() or 1))]
    commands = {"tests": tests, "tuning": [*bench, "--tune", *["--quick"] * (not gpu)]}
    commands["compiling"] = [sys.executable, "-m", "tvai_mca.benchmarks.precompile"]
    with_vllm = ROOT / ".venv-vllm/bin/python"
    python = str(with_vllm) if gpu and with_vllm.exists() else sys.executable
    commands["serving"] = [
        python,
        "-m",
        "tvai_mca.benchmarks.serving",
        "--output",
        str(folder / _SERVING),
    ]
    # The winners stay in the folder, so that they travel with it.
    environment = {"HF_HUB_OFFLINE": "1", "TVAI_MCA_CACHE": str(folder)}
    interpreted = environment | {"TRITON_INTERPRET": "1"}
    return {
        name: Stage(
            commands.get(name) or [*bench, "--all", "--suites", name, "--output", str(folder)],
            share,
            interpreted if name == "tuning" and not gpu else environment,
        )
        for name, share in SHARES.items()
    }


def run(folder: Path, machine: str, todo: dict[str, Stage], deadline: float) -> dict[str, str]:
    """Return each stage's state: "done", "failed", "cut short" or "not reached"."""
    path = folder / "stages.json"
    stored: report.Json = {"machine": machine, "stages": {}}
    if path.exists():
        stored = json.loads(path.read_bytes())
    if stored["machine"] != machine:
        raise ValueError(f"{folder} holds a report from {stored['machine']}; use another folder")
    states = dict.fromkeys(todo, "not reached") | stored["stages"]

    def save() -> None:
        write_json(path, {"machine": machine, "stages": states})
        (folder / "report.md").write_text(page(folder, machine, states), encoding="utf-8")

    save()
    waiting = [name for name in todo if states[name] != "done"]
    # In the second round each may take all that is left, so that a slow case gets to its end.
    for shared in (True, False):
        for index, name in enumerate(waiting):
            left = deadline - time.monotonic()
            if left < _OVERHEAD_SECONDS:
                break
            share = todo[name].share / sum(todo[later].share for later in waiting[index:])
            states[name] = "cut short"
            save()
            seconds = max(left * share, _OVERHEAD_SECONDS) if shared else left
            states[name] = _run_stage(name, todo[name], seconds, folder / "log.txt")
            print(f"{name}: {states[name]}", flush=True)
            save()
        waiting = [name for name in waiting if states[name] == "cut short"]
    return states


def _run_stage(name: str, stage: Stage, seconds: float, log: Path) -> str:
    with log.open("a", encoding="utf-8") as file:
        print(f"\n==== {name}, for at most {seconds:.0f} s", file=file, flush=True)
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=os.environ | stage.environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "cut short"
    finally:
        with contextlib.suppress(ProcessLookupError):  # with its workers and its compilers
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for torn in log.parent.glob("*.json.*.partial"):
            torn.unlink()


def page(folder: Path, machine: str, states: dict[str, str]) -> str:
    parts = ["# GPU report", machine, report.table([("stage", "state"), *states.items()])]
    parts += ["Every stage's output is in log.txt.", *_tests(folder / "tests.jsonl")]
    for tuned in folder.glob("*-triton-*.json"):
        winners = json.loads(tuned.read_bytes())["tiles"].items()
        rows = [(key, ", ".join(f"{n} {x}" for n, x in own.items())) for key, own in winners]
        parts += ["## Tuning", report.table([("entry", "winner"), *rows])]
    for device, suites in report.load(folder).items():
        parts += report.sections(suites, report.path(Path(), device, "png").name)
    if (folder / _SERVING).exists():
        parts += ["## Serving", (folder / _SERVING).read_text(encoding="utf-8").strip()]
    return "\n\n".join(parts) + "\n"


def _tests(ledger: Path) -> list[str]:
    if not ledger.exists():
        return []
    rows = {row["test"]: row for row in map(json.loads, ledger.read_bytes().splitlines())}
    outcomes = [row["outcome"] for row in rows.values()]
    counts = ", ".join(f"{outcomes.count(o)} {o}" for o in ("passed", "failed", "skipped"))
    failures = [
        f"- `{test}`: {row['why']}" for test, row in rows.items() if row["outcome"] == "failed"
    ]
    return ["## Tests", f"{counts}.", *["\n".join(failures)] * bool(failures)]


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-report", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path("gpu-report"), help="default: %(default)s"
    )
    parser.add_argument("--minutes", type=float, default=9, help="default: %(default)s")
    parser.add_argument("--stages", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--quick", action="store_true", help="one small case in each benchmark")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the stage is stopped too
    folder, gpu = options.output.resolve(), torch.cuda.is_available()
    packages = (f"{name} {version}" for name, version in versions().items())
    machine = f"{device_name(torch.device('cuda' if gpu else 'cpu'))}; {', '.join(packages)}"
    machine += "" if gpu else "; a rehearsal without a GPU"
    todo = {n: s for n, s in stages(folder, gpu, options.quick).items() if n in options.stages}
    try:
        states = run(folder, machine, todo, start + 60 * options.minutes - _OVERHEAD_SECONDS)
    except ValueError as error:
        parser.error(str(error))
    for device, suites in report.load(folder).items():  # a stage that was stopped drew nothing
        report.plot(suites.values(), report.path(folder, device, "png"))
    print(f"\n{page(folder, machine, states)}\nThis is {folder / 'report.md'}.")
    if set(states.values()) != {"done"}:
        print("Run it again to go on with the stages that are not done.")
    return int("failed" in states.values())


if __name__ == "__main__":
    sys.exit(main())
