"""Runs compilations in parallel. `ThreadPoolExecutor` raises on any use after the main thread has ended."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

THREAD_COUNT = min(16, len(os.sched_getaffinity(0)))


class ThreadPool:
    """A context in which at most `thread_count` submitted calls run at once. It waits for all of them on exit."""

    def __init__(self, thread_count: int) -> None:
        self._semaphore = threading.Semaphore(thread_count)
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.join_threads()

    def join_threads(self) -> None:
        for thread in self._threads:
            thread.join()

    def submit[Result](self, function: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        future: Future[Result] = Future()

        def run() -> None:
            with self._semaphore:
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)

        # Autograd's threads are daemons, whose children would be too. Exit must not kill a thread inside LLVM.
        thread = threading.Thread(target=run, daemon=False)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future


# Prefetched kernels can still be in LLVM or ptxas after the call that started them has returned.
compilation_pool = ThreadPool(THREAD_COUNT)
os.register_at_fork(before=compilation_pool.join_threads)  # a child would inherit their locks and pipes
