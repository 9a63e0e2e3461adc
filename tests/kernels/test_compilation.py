"""Every kernel, exactly as launched, compiled for cards that need not be here."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.devices import needs_triton
from tvai_mca.testing.problems import FEATURES

pytestmark = needs_triton
ALL_FEATURES = " ".join(FEATURES)
KERNELS = {"forward", "decode", "dq", "dkdv"}


def run(*arguments):
    """The compiler needs a process in which the interpreter is off."""
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@functools.cache
def compile_kernels(target, dim, features, dtype="bfloat16", passes="training twin", more=""):
    """The reports of the kernels that multiply matrices, once every kernel is known to fit."""
    from tvai_mca.benchmarks.compiler import TARGETS

    options = f"--targets {target} --dims {dim} --dtypes {dtype} --passes {passes}"
    options += f" --features {features} --json {more}"
    output = run("-m", "benchmarks.compiler", *options.split())
    reports = list(map(json.loads, output.splitlines()))
    assert all(report["shared_bytes"] <= TARGETS[target] for report in reports), reports
    by_name = {report["kernel"].removesuffix("_kernel"): report for report in reports}
    return {name: by_name[name] for name in by_name.keys() - {"merge", "rotate", "segment"}}


@pytest.mark.parametrize(
    ("target", "dim", "features", "dtype"),
    [
        ("sm80", 128, "boost mca", "bfloat16"),
        ("sm89", 64, "boost mca", "float16"),
        ("sm90", 64, "boost mca", "float16"),
        ("sm90", 128, "boost mca", "bfloat16"),
    ],
)
def test_main_loops_are_clean(target, dim, features, dtype):
    reports = compile_kernels(target, dim, features, dtype)
    assert reports.keys() == KERNELS
    for name, report in reports.items():
        assert report["loops"], report
        assert not any(loop["spills"] for loop in report["loops"]), report
        assert not report["serialised"], report
        if target == "sm90" and name != "decode":  # wgmma needs 64 rows
            assert all(loop["hgmma"] for loop in report["loops"]), report


def test_tiles_without_a_boosted_row_pay_nothing_for_the_tables():
    """The boosted loops grow, and the two plain ones do not. The slack is the assembler's."""
    papers = compile_kernels("sm90", 128, "boost mca", "bfloat16")
    learning = compile_kernels("sm90", 128, "tables mca", "bfloat16")
    assert not any(loop["spills"] for report in learning.values() for loop in report["loops"])
    for name in ("forward", "dq", "dkdv"):
        pairs = zip(papers[name]["loops"], learning[name]["loops"], strict=True)
        growth = sorted(after["instructions"] / before["instructions"] for before, after in pairs)
        assert growth[1] <= 1.01 < growth[2], (name, growth)


@pytest.mark.parametrize(
    ("target", "dim", "dtype"),
    [
        ("sm75", 128, "float16"),
        ("sm86", 128, "float16"),
        ("sm89", 256, "bfloat16"),
        ("sm89", 256, "float32"),
        ("sm90", 128, "bfloat16"),
        ("sm100", 72, "bfloat16"),
        ("gfx942", 128, "bfloat16"),
    ],
)
def test_everything_on_fits_shared_memory(target, dim, dtype):
    reports = compile_kernels(target, dim, ALL_FEATURES, dtype, "training decode twin", "--fit")
    assert reports.keys() == KERNELS


def test_the_taller_decode_tile_fits_with_a_table_for_each_head():
    assert compile_kernels("sm89", 128, ALL_FEATURES, passes="decode twin", more="--fit --group 17")


@pytest.mark.parametrize(("target", "dim"), [("sm89", 256), ("gfx942", 128)])
def test_a_servers_kernels_fit(target, dim):
    reports = compile_kernels(target, dim, "tables mca pages", passes="prefill twin", more="--fit")
    assert reports.keys() == {"store", "forward", "decode"}


def test_lengths_spans_and_gains_cause_no_compilation():
    program = """
import torch, tvai_mca
from tvai_mca.benchmarks.compiler import compile_only

def call(n_queries, n_keys):
    q, k = (torch.zeros(1, 4, n, 64, dtype=torch.float16) for n in (n_queries, n_keys))
    layout = tvai_mca.Layout(torch.tensor([[[n_keys % 7, 50], [50, n_keys - 3]]]))
    tvai_mca.attention(q, k, k, layout, torch.rand(3)[1:], backend="triton")

with compile_only("sm80") as kernels:
    for n in range(600, 901):
        call(1, n)
    for n in range(600, 620):
        call(n, n)
print(*sorted(kernel.name for kernel in set(kernels)))
"""
    assert run("-c", program).split() == ["decode_kernel", "forward_kernel", "merge_kernel"]


def test_a_repeated_launch_gets_the_kernel_that_triton_would_pick():
    program = """
import functools, torch, triton
from tvai_mca.benchmarks.compiler import compile_only
from tvai_mca.kernels.rope import rotate

class Launched:
    def __init__(self, kernel, dispatch):
        self.kernel, self.dispatch = kernel, dispatch

    def __getitem__(self, grid):
        return lambda *args: repeats.append(self.dispatch(*args) or kernels[-1] is self.kernel)

def run(function, *args, **options):
    dispatch = functools.partial(stock, function, **options)
    return dispatch(*args) or Launched(kernels[-1], dispatch)

wide, angles = torch.zeros(2, 2, 40, 64), torch.zeros(1, 40, 32)
views = [wide[..., :32], wide[..., 1:33], wide[..., ::2], wide[:, :1, :, :32]]
views.append(wide.half()[..., :32])
repeats = []
with compile_only("sm80") as kernels:
    stock, triton.JITFunction.run = triton.JITFunction.run, run
    for x in views * 2:
        rotate(x, angles, angles)
print(len(set(kernels)), *repeats)
"""
    assert run("-c", program).split() == ["5", *["True"] * 5]


def test_multiply_adds_are_fused_whatever_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    program = """
import torch
from tvai_mca.benchmarks.compiler import compile_only
from tvai_mca.kernels.rope import rotate

with compile_only("sm80") as kernels:
    rotate(torch.zeros(1, 1, 40, 32), torch.zeros(1, 40, 32), torch.zeros(1, 40, 32))
print(kernels[0].asm["ptx"])
"""
    assert "fma.rn.f32" in run("-c", program)


def test_the_unmasked_loop_is_as_short_as_a_plain_kernels():
    options = "--targets sm90 --dims 128 --features boost --passes prefill plain --json"
    ours, plain = map(json.loads, run("-m", "benchmarks.compiler", *options.split()).splitlines())
    shortest = [min(loop["instructions"] for loop in report["loops"]) for report in (ours, plain)]
    assert shortest[0] <= 1.05 * shortest[1]


@pytest.mark.parametrize("features", ["boost", "mca", "tables pages"])
def test_a_late_loop_has_its_softmax_after_its_products(features):
    """A tile of 128 by 64 on 8 warps is 32 exponentials for each thread."""
    program = """
from tvai_mca.benchmarks import compiler
from tvai_mca.kernels.configs import Tiles, trying

with trying("sm90 forward 128", Tiles(128, 64, 8, 3, late=True)):
    compiler.main()
"""
    options = f"--dims 128 --passes prefill --features {features} --json"
    report = json.loads(run("-c", program, *options.split()).splitlines()[-1])
    *quick, careful = report["loops"]
    assert quick
    assert not report["serialised"]
    assert all(loop["overlapping"] >= 32 and loop["optional"] for loop in quick), report
    assert not any(loop["spills"] for loop in (*quick, careful)), report


@pytest.mark.parametrize("tma", [False, True])
def test_a_candidate_is_compiled_with_every_feature(tma):
    """The larger tiles fit a plain prefill on an H100, and not MCA with a boost."""
    from tvai_mca.benchmarks.candidates import Candidate, Tiles, compile_apart
    from tvai_mca.benchmarks.compiler import TARGETS

    candidate = Candidate("sm90 forward 128", Tiles(128, 128, 8, 2 if tma else 3, tma=tma))
    compiled = compile_apart(candidate, "sm90", torch.bfloat16, [])
    assert compiled.error is None
    assert (0 < compiled.shared_bytes <= TARGETS["sm90"]) == tma
