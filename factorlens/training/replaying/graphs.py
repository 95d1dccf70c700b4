"""Recording CUDA graphs. No other file starts, ends or frees one."""

import gc
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

Graph = torch.cuda.CUDAGraph

_RECORDING = threading.Lock()  # torch allows a process one recording at a time


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


class Recorder:
    """Its graphs share one pool of memory, so what one leaves there holds only until the next."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @contextmanager
    def graph(self) -> Iterator[Graph]:
        """Not `torch.cuda.graph`, which waits for the device and empties the cache every time."""
        graph = torch.cuda.CUDAGraph()
        with _RECORDING, _without_collector(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()


def release_pools() -> None:
    """Of the graphs that are gone. torch would not do so when a later recording lacks memory."""
    with _RECORDING, suppress(RuntimeError):  # which it may raise after a failed recording
        torch.cuda.empty_cache()


def recover(device: torch.device, reason: str) -> None:
    """After a failed recording, torch's default generator refuses to draw until one succeeds."""
    with suppress(RuntimeError):
        scratch = torch.empty((), device=device)
        with Recorder(device).graph():
            scratch.zero_()
    warnings.warn(
        f"A step could not be recorded as a CUDA graph, so the steps run plainly. That gives the "
        f"same result more slowly. {reason}",
        stacklevel=2,
    )


def summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])


@contextmanager
def _without_collector() -> Iterator[None]:
    """It might free an older graph, which would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
