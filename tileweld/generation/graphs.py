"""Captures and replays CUDA graphs while other threads generate."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from tileweld.dispatch import records

_CAPTURE_TIMEOUT_SECONDS = 0.05

_condition = threading.Condition()
_block_depths: Counter[int] = Counter()  # of `block_capture`, by thread
_capturing_thread: int | None = None  # it may still be waiting to begin
_graphs: "WeakSet[Graph]" = WeakSet()  # PyTorch can share a memory pool only while a graph uses it


@contextmanager
def block_capture() -> Iterator[None]:
    """Keep other threads from capturing. Synchronizing the device during a capture fails, and so can sampling."""
    thread = threading.get_ident()
    with _condition:
        _condition.wait_for(lambda: _capturing_thread is None or thread in _block_depths)
        _block_depths[thread] += 1
    try:
        yield
    finally:
        with _condition:
            _block_depths[thread] -= 1
            if not _block_depths[thread]:
                del _block_depths[thread]
                _condition.notify_all()


def try_call_exclusively[Result](function: Callable[[], Result]) -> Result | None:
    """Call `function` once no other thread is in `block_capture`, or return None.

    The wait has a timeout, because a user's callback in another thread may be waiting for this one.
    """
    global _capturing_thread
    thread = threading.get_ident()
    with _condition:
        if _capturing_thread is not None:
            return None
        _capturing_thread = thread
    try:
        with _condition:
            has_access = _condition.wait_for(lambda: _block_depths.keys() <= {thread}, _CAPTURE_TIMEOUT_SECONDS)
        return function() if has_access else None
    finally:
        with _condition:
            _capturing_thread = None
            _condition.notify_all()


@functools.cache
def _get_graph_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graph:
    """All graphs of a device run on one stream, so they can share the memory of their temporaries."""

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        """Capture `function`, which must write its results to existing tensors."""
        self._graph, self._end_event = torch.cuda.CUDAGraph(), torch.cuda.Event()
        self._stream = _get_graph_stream(device)
        pool_owner = next((graph for graph in _graphs if graph._stream is self._stream), None)
        pool = None if pool_owner is None else pool_owner._graph.pool()
        # `torch.cuda.graph` would also synchronize and empty the allocator's cache.
        with torch.cuda.stream(self._stream):
            with torch.inference_mode(False):  # it can create tensors that every later capture writes
                self._graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                function()
            finally:
                self._graph.capture_end()
        _graphs.add(self)

    def launch(self, *later_graphs: "Graph") -> torch.cuda.Event:
        """Replay after the current stream's work, and concurrently with its later work. Return the replays' end."""
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for graph in (self, *later_graphs):
                graph._graph.replay()
        self._end_event.record(self._stream)
        return self._end_event


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and records.recorded_calls is None  # a replay would record no calls


def try_capture(function: Callable[[], None], device: torch.device) -> Graph | None:
    """Return None if another thread or a lack of memory prevents the capture."""

    def capture_function() -> Graph | None:
        try:
            return Graph(function, device)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # the allocator cannot do so during a capture
            return None

    return try_call_exclusively(capture_function)
