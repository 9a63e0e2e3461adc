"""One operator case: check each contender's output, then time them side by side."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tvai_mca.benchmarks import timing
from tvai_mca.benchmarks.cases import Workload
from tvai_mca.benchmarks.peers import Contender, Runner
from tvai_mca.checks import first_line
from tvai_mca.reference import dense_attention

# Twice the largest last-level cache of today's GPUs.
COLD_BYTES = 2**28
_CHECKED_ROWS = 64


def run_case(
    workload: Workload, contenders: dict[str, Contender], cold_bytes: int = COLD_BYTES
) -> dict[str, Any]:
    device, (batch, *_, length) = workload.device, workload.shape
    torch.compiler.reset()
    layers = workload.layers(cold_bytes)
    turns = itertools.cycle(range(len(layers)))  # shared, so that none warms a cache for the next
    rows: dict[str, dict[str, Any]] = {name: {"role": c.role} for name, c in contenders.items()}
    jobs = {}
    for name, contender in contenders.items():
        try:
            own = [contender.arrange(layer) for layer in layers]
            job = in_turns([as_job(layer, contender.prepare(layer)) for layer in own], turns)
            rows[name]["first_call_seconds"] = timing.seconds(job, device)
            if contender.role != "ceiling":
                _check(own[0], job())
            timing.seconds(job, device, calls=len(layers))
            rows[name]["peak_bytes"] = timing.peak_bytes(job, device)
            jobs[name] = job
        except Exception as error:  # a peer may lack a feature, a package or memory
            rows[name]["error"] = first_line(error)
        group = workload.shape.heads // workload.shape.kv_heads
        if "flex" in name and workload.decodes and device.type == "cuda" and group.bit_count() > 1:
            rows[name]["note"] = f"groups of {group} heads turn off FlexAttention's decode kernel"

    def plan() -> None:
        n_queries = 1 if workload.decodes else length
        workload.make_layout(batch).plan(batch, n_queries, length, workload.q.device)

    plan()
    times = timing.race(jobs | {"plan": plan}, device)
    for name, job in jobs.items():
        rows[name] |= times[name]
        if device.type == "cuda":
            rows[name]["host_seconds"] = timing.host_seconds(job, device)
            try:
                rows[name]["graph_seconds"] = timing.graph_seconds(job)
            except Exception as error:
                rows[name]["graph_error"] = first_line(error)
    return {"plan_seconds": times["plan"]["seconds"], "work": workload.work(), "contenders": rows}


def as_job(workload: Workload, runner: Runner) -> Runner:
    """For training, the forward and the backward pass, which gives dq."""
    if workload.kind != "training":
        return runner
    inputs = workload.q, workload.k, workload.v
    return lambda: torch.autograd.grad(runner(), inputs, workload.d_out)[0]


def in_turns(jobs: Sequence[Runner], turns: Iterator[int]) -> Runner:
    return jobs[0] if len(jobs) == 1 else lambda: jobs[next(turns)]()


def _check(p: Workload, result: Tensor) -> None:
    """Require the right function, on rows spread over the last head.

    This is far looser than the parity rule, so that no peer is left out for how it rounds.
    """
    rows = torch.linspace(0, p.n_queries - 1, min(_CHECKED_ROWS, p.n_queries)).long().to(p.device)
    q = p.q[-1:, -1:, rows].detach().float().requires_grad_()
    k, v = (x[-1:, -1:].detach().float() for x in p.caches[0])
    own = p.positions[-1:] if p.decodes else p.positions[rows]
    visible, scale = p.positions <= own[:, None], p.shape.head_dim**-0.5
    g = None if p.mca else (rows == p.n_queries - 1)[:, None] * p.key_gains
    expected = dense_attention(q, k, v, visible, g, scale)
    if p.kind == "twin":
        k, v = (x[-1:, -1:].float() for x in p.caches[1])
        boosted = dense_attention(q, k, v, visible, g, scale)
        expected = torch.cat([expected[:, :, :1], boosted[:, :, 1:]], dim=2)
    if p.kind == "training":
        (expected,) = torch.autograd.grad(expected, q, p.d_out[-1:, -1:, rows].float())
    size = expected.norm(dim=3)
    floor = max(0.1 * size.mean().item(), 0.01)  # one key's row has no gradient at all
    error = (result[-1:, -1:, rows].float() - expected).norm(dim=3) / (size + floor)
    if not error.max() < (1e-4 if result.dtype == torch.float32 else 0.1):
        raise ValueError(f"wrong output: a row is off by {error.max():.1%}")
