"""Clocks and memory meters."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Job = Callable[[], Any]
_BURST_SECONDS, _GPU_BURST_SECONDS = 0.02, 0.005


def seconds(job: Job, device: torch.device, calls: int = 1) -> float:
    """Wall time per call, back to back. It is the host's time where that exceeds the device's."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        job()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def summarise(samples: list[float]) -> dict[str, float]:
    """The median, and the interquartile range as a fraction of it."""
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return {"seconds": median, "spread": (high - low) / median}


def race(jobs: Mapping[str, Job], device: torch.device) -> dict[str, dict[str, float]]:
    """Time warmed-up jobs in turns, so that drift in the machine falls on all alike."""
    once = {name: seconds(job, device) for name, job in jobs.items()}
    burst = _GPU_BURST_SECONDS if device.type == "cuda" else _BURST_SECONDS
    calls = {name: max(1, round(burst / own)) for name, own in once.items()}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(9 if sum(once.values()) < 2 else 3):
        for name, job in jobs.items():
            samples[name].append(seconds(job, device, calls[name]))
    return {name: summarise(own) for name, own in samples.items()}


def graph_seconds(job: Job) -> float:
    """Median time per call when replayed from a CUDA graph."""
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(job, rep=5, return_mode="median") / 1e3


def host_seconds(job: Job, device: torch.device) -> float:
    """The time that a call keeps the host busy, with room in the device's queue."""
    synchronize(device)
    return min(seconds(job, torch.device("cpu"), calls=5) for _ in range(3))


def peak_bytes(job: Job, device: torch.device) -> int:
    """The most tensor memory that the job holds at once, its result included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        job()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes), default=0)


def ceilings(device: torch.device, dtype: torch.dtype, quick: bool) -> dict[str, float]:
    """What a large matrix product and a large copy reach here. A copy reads and writes."""
    side = 8192 if device.type == "cuda" else 512 if quick else 2048
    a = torch.randn(side, side, device=device, dtype=dtype)
    source = torch.ones(2**24 if quick else 2**28, device=device)
    target = source.clone()
    times = race({"product": lambda: a @ a, "copy": lambda: target.copy_(source)}, device)
    return {
        "flops": 2 * side**3 / times["product"]["seconds"],
        "bytes": 2 * source.nbytes / times["copy"]["seconds"],
    }
