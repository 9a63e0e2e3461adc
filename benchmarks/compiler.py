"""Compile the kernels for a GPU that is not there, exactly as they would be launched.

    python -m benchmarks.compiler --targets sm90 --dims 128

It needs a process without TRITON_INTERPRET, and replaces parts of Triton's private API.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from tvai_mca.benchmarks.plain_kernel import launch_plain
from tvai_mca.kernels import backend, configs
from tvai_mca.testing.problems import FEATURES, PAGES, PASSES, Problem, Shape

# Bytes of shared memory that one program may use.
TARGETS = {
    "sm75": 65_536,
    "sm80": 166_912,
    "sm86": 101_376,
    "sm89": 101_376,
    "sm90": 232_448,
    "sm100": 232_448,
    "sm120": 101_376,
    "gfx942": 65_536,
}


@dataclasses.dataclass(frozen=True)
class Loop:
    """Static instruction counts of one innermost loop that multiplies matrices.

    `optional` counts those of its `instructions` that a branch can pass over, such as a mask's.
    `overlapping` counts the exponentials after its last product, which can run while that does.
    """

    instructions: int
    optional: int
    overlapping: int
    spills: int
    hgmma: int
    async_copies: int


@dataclasses.dataclass(frozen=True)
class Report:
    """One compiled kernel. Registers and loops are read for NVIDIA targets only."""

    kernel: str
    shared_bytes: int
    registers: int = 0
    serialised: bool = False
    loops: tuple[Loop, ...] = ()


def kind_of(target: str) -> str:
    return "amd" if target.startswith("gfx") else configs.gpu_kind(divmod(int(target[2:]), 10))


@contextlib.contextmanager
def compile_only(target: str, only: str | None = None) -> Iterator[list[Any]]:
    """Turn launches on CPU tensors into compilations for `target`, and collect the kernels.

    With `only`, kernels of any other name are passed over.
    """
    kind = kind_of(target)
    gpu = GPUTarget("hip", target, 64) if kind == "amd" else GPUTarget("cuda", int(target[2:]), 32)
    driver = mock.Mock(get_current_target=lambda: gpu, get_current_device=lambda: target)
    kernels: list[Any] = []
    run = triton.JITFunction.run

    def warm_up(function: Any, *args: Any, **options: Any) -> None:
        if only in (None, function.__name__):
            kernels.append(run(function, *args, **options | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", warm_up),
        mock.patch.object(configs, "gpu", return_value=configs.Gpu(kind, 132)),
        mock.patch.object(backend, "INTERPRETED", True),
    ):
        yield kernels


def run_once(problem: Problem) -> None:
    """Launch every kernel that the problem takes."""
    training = problem.kind == "training"
    q, k, v = (x.detach().requires_grad_(training) for x in (problem.q, problem.k, problem.v))
    out = problem.attend(q, k, v, "triton")
    if training:
        out = out[0] if isinstance(out, tuple) else out
        torch.autograd.grad(out, q, torch.empty_like(out))


def inspect(kernel: Any) -> Report:
    """Read a kernel's resources and loops from the assembler and the disassembler."""
    if "cubin" not in kernel.asm:
        return Report(kernel.name, kernel.metadata.shared)
    tools = triton.knobs.nvidia
    arch = re.findall(r"\.target (\w+)", kernel.asm["ptx"])[0]
    ptxas = get_ptxas(kernel.metadata.target.arch)
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = _run(tools.cuobjdump.path, "-res-usage", cubin)
        listing = _run(tools.cuobjdump.path, "-sass", cubin)
        log = ""
        if "wgmma" in kernel.asm["ptx"]:  # only the assembler's log tells of serialisation
            ptx.write_text(kernel.asm["ptx"])
            log = _run(ptxas.path, "-v", f"--gpu-name={arch}", ptx, "-o", cubin)
    registers = int(re.findall(r"REG:(\d+)", usage)[0])
    loops = tuple(_loops(listing))
    return Report(kernel.name, kernel.metadata.shared, registers, "serialized" in log, loops)


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def _loops(listing: str) -> Iterator[Loop]:
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);"
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in re.findall(pattern, listing)]
    end = max(at for at, opcode, _ in code if opcode == "EXIT")  # retry stubs come after it
    targets = ((at, re.search(r"0x([0-9a-f]+)", rest)) for at, op, rest in code if op == "BRA")
    jumps = {at: int(target[1], 16) for at, target in targets if target}
    covered = -1
    for last, first in jumps.items():
        if covered < first < last < end:
            own = {at: opcode for at, opcode, _ in code if first <= at <= last}
            body = Counter(own.values())
            if any("MMA" in opcode for opcode in body):
                covered = last
                skips = [(at, to) for at, to in jumps.items() if first <= at < to <= last]
                optional = sum(any(at < place < to for at, to in skips) for place in own)
                product = max(at for at, opcode in own.items() if "MMA" in opcode)
                overlapping = sum(own[at] == "MUFU" for at in own if at > product)
                counts = body["LDL"] + body["STL"], body["HGMMA"], body["LDGSTS"]
                yield Loop(len(own), optional, overlapping, *counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["sm90"])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--passes", nargs="+", choices=(*PASSES, "plain"), default=PASSES)
    parser.add_argument("--features", nargs="*", choices=(*FEATURES, PAGES), default=["boost"])
    parser.add_argument("--group", type=int, default=4, help="query heads for each key head")
    parser.add_argument("--fit", action="store_true", help="report shared memory alone")
    parser.add_argument("--json", action="store_true", help="print one JSON object per kernel")
    options = parser.parse_args()
    for target, dtype, dim, name in itertools.product(
        options.targets, options.dtypes, options.dims, options.passes
    ):
        with compile_only(target) as kernels:
            if name == "plain":
                launch_plain(getattr(torch, dtype), dim)
            else:
                shape, cpu = Shape(1, 2 * options.group, 2, dim, 640), torch.device("cpu")
                run_once(Problem(name, options.features, shape, cpu, getattr(torch, dtype), True))
        for kernel in dict.fromkeys(kernels):
            report = Report(kernel.name, kernel.metadata.shared) if options.fit else inspect(kernel)
            if options.json:
                case = {"target": target, "dtype": dtype, "dim": dim, "pass": name}
                case |= {"features": options.features, "triton": triton.__version__}
                print(json.dumps(case | dataclasses.asdict(report)))
                continue
            loops = " ".join(
                f"{loop.instructions - loop.optional}"
                + f"+{loop.optional}" * (loop.optional > 0)
                + f"({loop.spills} spills)" * (loop.spills > 0)
                for loop in report.loops
            )
            print(
                f"{target:6} {dtype:8} D={dim:<3} {name:8} {report.kernel:14} "
                f"shared={report.shared_bytes:<6} registers={report.registers:<3} "
                f"loops: {loops or '-'}{' wgmma serialised' if report.serialised else ''}"
            )


if __name__ == "__main__":
    main()
