"""One operator case: check each contender's output, then time them side by side."""

import functools
from typing import Any

import torch
from torch import Tensor

from tvai_mca.benchmarks import timing
from tvai_mca.benchmarks.cases import Problem
from tvai_mca.benchmarks.peers import Contender, Runner, make_layout
from tvai_mca.reference import dense_attention

# A model plans once for this many calls.
_LAYERS = 32
_CHECKED_ROWS = 64


def run_case(problem: Problem, contenders: dict[str, Contender]) -> dict[str, Any]:
    device = problem.device
    torch.compiler.reset()
    rows: dict[str, dict[str, Any]] = {name: {"role": c.role} for name, c in contenders.items()}
    jobs = {}
    for name, contender in contenders.items():
        try:
            own = problem.presorted() if contender.presorted else problem
            job = as_job(own, contender.prepare(own))
            rows[name]["first_call_seconds"] = timing.seconds(job, device)
            if contender.role != "ceiling":
                check(own, job())
            rows[name]["peak_bytes"] = timing.peak_bytes(job, device)
            jobs[name] = job
        except Exception as error:  # a peer may lack a feature, a package or memory
            rows[name]["error"] = describe(error)
    plan = functools.partial(_plan, problem)
    plan()
    times = timing.race(jobs | {"plan": plan}, device)
    for name, job in jobs.items():
        rows[name] |= times[name]
        if device.type == "cuda":
            rows[name]["host_seconds"] = timing.host_seconds(job, device)
            try:
                rows[name]["graph_seconds"] = timing.graph_seconds(job)
            except Exception as error:
                rows[name]["graph_error"] = describe(error)
    if not problem.case.decodes:  # `generate` plans its decode steps 256 at a time
        for key in {"seconds", "graph_seconds"} & rows["ours"].keys():
            rows["ours"][key] += times["plan"]["seconds"] / _LAYERS
    return {"plan_seconds": times["plan"]["seconds"], "work": problem.work(), "contenders": rows}


def describe(error: Exception) -> str:
    return (
        f"{type(error).__name__}: {str(error).strip().splitlines()[0][:90] if str(error) else ''}"
    )


def as_job(problem: Problem, runner: Runner) -> Runner:
    """For training, the forward and the backward pass, which gives dq."""
    if problem.case.suite != "training":
        return runner
    inputs = problem.q, problem.k, problem.v
    return lambda: torch.autograd.grad(runner(), inputs, problem.d_out)[0]


def _plan(p: Problem) -> None:
    make_layout(p).plan(p.case.batch, p.n_queries, p.case.length, p.q.device)


def check(p: Problem, result: Tensor) -> None:
    """Compare rows spread over the last head with the reference. The tests hold the tight rule."""
    rows = torch.linspace(0, p.n_queries - 1, min(_CHECKED_ROWS, p.n_queries)).long().to(p.device)
    q = p.q[-1:, -1:, rows].detach().float().requires_grad_()
    k, v = (x[-1:, -1:].detach().float() for x in (p.k, p.v))
    own = p.positions[-1:] if p.case.decodes else p.positions[rows]
    visible = p.positions <= own[:, None]
    g = None if p.mca else (rows == p.n_queries - 1)[:, None] * p.key_gains
    expected = dense_attention(q, k, v, visible, g, p.dim**-0.5)
    if p.case.suite == "twin":
        boosted = [x[-1:, -1:].float() for x in p.boosted_cache]
        second = dense_attention(q, boosted[0], boosted[1], visible, g, p.dim**-0.5)
        expected = torch.cat([expected[:, :, :1], second[:, :, 1:]], dim=2)
    if p.case.suite == "training":
        (expected,) = torch.autograd.grad(expected, q, p.d_out[-1:, -1:, rows].float())
    size = expected.norm(dim=3)
    error = (result[-1:, -1:, rows].float() - expected).norm(dim=3) / (size + 0.1 * size.mean())
    if not error.max() < (1e-4 if result.dtype == torch.float32 else 0.1):
        raise ValueError(f"wrong output: a row is off by {error.max():.1%}")
