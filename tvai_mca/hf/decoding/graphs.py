"""Capturing a function as a CUDA graph, in a process whose other work must not notice."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

Job = Callable[[], Any]

_lock = threading.RLock()
_users = 0


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Mark work that may draw random numbers, which PyTorch forbids while any thread captures."""
    global _users
    with _lock:
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1


@contextlib.contextmanager
def alone() -> Iterator[bool]:
    """Hold off new users, and tell whether the caller is the only one, as what follows requires.

    So one graph lives at a time. They all have the same memory, and PyTorch frees a stream's cuBLAS
    workspace with any graph of that stream.
    """
    with _lock:
        yield _users == 1


def may_capture(device: torch.device) -> bool:
    """Other threads are a server's, most likely, and its other models would fail in a capture."""
    return device.type == "cuda" and threading.current_thread() is threading.main_thread()


def rehearse(job: Job, device: torch.device) -> tuple[Any, bool]:
    """Run `job` where it would be captured. Also tell if it can be: it never waits for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with _aside(device), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = job()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, not any("called a synchronizing" in str(own.message) for own in caught)


def capture(job: Job, device: torch.device) -> Job:
    """A function that repeats the job's kernels, and returns its result, overwritten in place."""
    graph = torch.cuda.CUDAGraph()
    with _aside(device) as pool:
        # `torch.cuda.graph` would also wait for the device, and empty the allocator's cache. In a
        # stricter mode, the capture would fail if the garbage collector freed another graph.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            result = job()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[Any]:
    """Go on in a stream that can be captured, and give the memory pool for its graphs."""
    (stream, keeper), current = _stream_and_keeper(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield keeper.pool()
    finally:
        current.wait_stream(stream)


@functools.cache
def _stream_and_keeper(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The graph keeps one pool alive. PyTorch would hold on to a new one for every capture."""
    stream, keeper = torch.cuda.Stream(device, priority=-1), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), torch.inference_mode(False):
        keeper.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=device)
        keeper.capture_end()
    return stream, keeper
