"""Shows on a terminal that kernels are being compiled and tuned, once that has taken more than two seconds."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tileweld.runtime.compiler import get_compiled_kernel_count

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.2
_MAX_GAP_SECONDS = 1.0  # a model's first step compiles for one operator after another, and their times add up

_start_time, _end_time = 0.0, -_MAX_GAP_SECONDS  # of the current sequence of contexts


@contextmanager
def report_progress() -> Iterator[None]:
    """Keep a status line on standard error, and erase it on exit. The caller must hold the autotuner's lock."""
    global _start_time, _end_time
    if not getattr(sys.stderr, "isatty", bool)():  # a logger may have replaced the stream
        yield
        return
    if (now := time.monotonic()) - _end_time >= _MAX_GAP_SECONDS:
        _start_time = now
    finished = threading.Event()
    thread = threading.Thread(target=_show_status_until, args=(finished,))
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        _end_time = time.monotonic()


def _show_status_until(finished: threading.Event) -> None:
    is_shown = False
    while not finished.wait(_REFRESH_SECONDS):
        if (seconds := time.monotonic() - _start_time) > _DELAY_SECONDS:
            status = f"Tileweld is compiling and tuning kernels: {get_compiled_kernel_count()} ready, {seconds:.0f} s"
            print(f"\r{status}\x1b[K", end="", file=sys.stderr, flush=True)
            is_shown = True
    if is_shown:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
