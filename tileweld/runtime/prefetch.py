"""Holds the launches that later calls are expected to need, which compile while another call waits for its kernels."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator

from tileweld.runtime.compiler import CompilationJob

_MIN_CORE_COUNT = 4  # with fewer, prefetching takes a core from the kernels that the caller waits for
_MAX_PREDICTIONS = 32

_predictions: deque[Iterator[CompilationJob]] = deque(maxlen=_MAX_PREDICTIONS)


def add_prediction(jobs: Iterator[CompilationJob]) -> None:
    """`jobs` is advanced only while a call waits for the compiler, so a generator costs nothing with warm caches."""
    if len(os.sched_getaffinity(0)) >= _MIN_CORE_COUNT:
        _predictions.append(jobs)


def pop_job() -> CompilationJob | None:
    """Return a job of the latest prediction, as backward runs in reverse. The caller must hold the autotuner's lock."""
    while _predictions:
        jobs = _predictions.pop()
        with contextlib.suppress(Exception):  # StopIteration, or an error that the predicted call will raise itself
            job = next(jobs)
            _predictions.append(jobs)
            return job
    return None
