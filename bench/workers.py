"""Compiles jobs in parallel worker processes, then measures them one at a time on an otherwise idle GPU."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

import torch

from bench import compat
from bench.targets import Result

type ReserveMemory = Callable[[float], None]  # frees cached GPU memory, then blocks until that many GiB are granted
_REPLY_TIMEOUT_S = 400  # after which a worker is considered hung
_MIN_GIB_PER_WORKER = 4.5


class Job(Protocol):
    def warm_up(self, reserve_memory: ReserveMemory) -> None: ...

    def measure(self) -> list[Result]: ...

    def make_empty_results(self) -> list[Result]:
        """Return the results of `measure` without their measurements."""


class CompileTimeout(BaseException):
    """Derives from BaseException, since compilers catch Exception and continue."""


@contextlib.contextmanager
def set_timeout(seconds: float) -> Iterator[None]:
    """Raise CompileTimeout in the context after `seconds`, or never if it is 0. An enclosing timeout is paused."""

    def raise_timeout(*_: object) -> None:
        raise CompileTimeout(f"exceeded {seconds:g} s")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # repeats each second, in case it is caught
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def stop_processes(processes: Sequence[BaseProcess], timeout_s: float = 5) -> None:
    deadline = time.monotonic() + timeout_s
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _run_worker(make_jobs: Callable[[], Sequence[Job]], pipe: Connection) -> None:
    """Answer each ("warm_up" or "measure", job index) with ("done", results) or ("failed", message), until None."""
    compat.set_recompile_limit(64)  # jobs share functions, and each shape is compiled separately
    jobs: list[Any] = list(make_jobs())

    def reserve_memory(gib: float) -> None:
        with set_timeout(0):
            gc.collect()
            torch.cuda.empty_cache()
            pipe.send(("reserve", gib))
            pipe.recv()

    for phase, index in iter(pipe.recv, None):
        try:
            reply = "done", jobs[index].warm_up(reserve_memory) if phase == "warm_up" else jobs[index].measure()
        except Exception as error:
            traceback.print_exc()
            reply = "failed", format_error(error)
        if phase == "measure" or reply[0] == "failed":
            jobs[index] = None
            gc.collect()  # patched and compiled models have reference cycles, which keep their weights allocated
        try:
            if phase == "warm_up":
                reserve_memory(0)
            else:
                torch.cuda.empty_cache()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # raises after a kernel fault, which leaves the CUDA context unusable
        finally:
            pipe.send(reply)


class _Worker:
    """The parent process's handle to a worker process."""

    def __init__(self, make_jobs: Callable[[], Sequence[Job]]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_run_worker, args=(make_jobs, child_pipe))
        self.process.start()
        child_pipe.close()  # so that `recv` raises EOFError when the worker exits
        self.job_index, self.reserved_gib, self.requested_gib = 0, 0.0, None
        self.last_message_time = time.monotonic()

    def send(self, message: Any) -> None:
        self.last_message_time = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` reports that the worker exited
            self.pipe.send(message)

    def get_remaining_timeout(self) -> float:
        return max(self.last_message_time + _REPLY_TIMEOUT_S - time.monotonic(), 0)

    def receive(self) -> tuple[str, Any]:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(self.get_remaining_timeout()):
                return self.pipe.recv()
        stop_processes([self.process], 0)
        return "crashed", "the worker process exited or timed out"


def _warm_up_jobs(workers: list[_Worker], job_count: int, budget_gib: float) -> Iterator[tuple[int, _Worker, str, Any]]:
    """Schedule jobs and GPU memory, and yield (job index, worker, status, payload) as each warm-up ends.

    The parent tracks reservations, so that a crashed worker's is released.
    """
    pending_indices, busy_workers = deque(range(job_count)), set()

    def assign_job(worker: _Worker) -> None:
        if pending_indices:
            worker.job_index = pending_indices.popleft()
            worker.send(("warm_up", worker.job_index))
            busy_workers.add(worker)

    for worker in workers:
        assign_job(worker)
    while busy_workers:
        blocked = [worker for worker in busy_workers if worker.requested_gib is not None]
        for worker in sorted(blocked, key=lambda worker: worker.last_message_time):
            total_gib = sum(other.reserved_gib for other in busy_workers)
            if not total_gib or not worker.requested_gib or total_gib + worker.requested_gib <= budget_gib:
                worker.reserved_gib, worker.requested_gib = worker.requested_gib, None
                worker.send("granted")
        running = [worker for worker in busy_workers if worker.requested_gib is None]
        ready = wait([worker.pipe for worker in running], min(worker.get_remaining_timeout() for worker in running))
        for worker in (worker for worker in running if worker.pipe in ready or not worker.get_remaining_timeout()):
            status, payload = worker.receive()
            worker.reserved_gib = 0
            if status == "reserve":
                worker.requested_gib, worker.last_message_time = payload, time.monotonic()
                continue
            busy_workers.remove(worker)
            yield worker.job_index, worker, status, payload
            if status != "crashed":
                assign_job(worker)


def run_jobs(
    make_jobs: Callable[[], Sequence[Job]], worker_count: int | None, idle_gib: float = 1, compile_threads: int = 1
) -> Iterator[Result]:
    """Yield every job's results. A job that raises yields results with the error; one whose worker crashes, none.

    Each worker calls `make_jobs` itself, and holds about `idle_gib` of GPU memory between jobs.
    """
    jobs, free_gib, start_time = make_jobs(), torch.cuda.mem_get_info()[0] / 2**30, time.monotonic()
    default_worker_count = min(len(os.sched_getaffinity(0)), max(int(free_gib / _MIN_GIB_PER_WORKER), 1))
    worker_count = min(worker_count or default_worker_count, len(jobs))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))  # the workers already use every core
    print(f"Compiling {len(jobs)} cases in {worker_count} processes.", flush=True)

    def get_results(index: int, status: str, payload: Any) -> list[Result]:
        if status == "done":
            return payload
        results = jobs[index].make_empty_results()
        if status == "crashed":
            print(f"No result for {results[0]['case']}: {payload}.", flush=True)
            return []
        return [result | {"errors": {"tileweld": payload}} for result in results]

    workers: list[_Worker] = []
    try:
        workers.extend(_Worker(make_jobs) for _ in range(worker_count))
        worker_by_job_index, budget_gib = {}, 0.8 * (free_gib - worker_count * idle_gib)
        for index, worker, status, payload in _warm_up_jobs(workers, len(jobs), budget_gib):
            if status == "done":
                worker_by_job_index[index] = worker
            else:
                yield from get_results(index, status, payload)
        print(f"Compiled after {time.monotonic() - start_time:.0f} s.", flush=True)
        for index, worker in sorted(worker_by_job_index.items()):
            worker.send(("measure", index))
            yield from get_results(index, *worker.receive())
        print(f"Finished after {time.monotonic() - start_time:.0f} s.", flush=True)
    finally:
        for worker in workers:
            worker.send(None)
        stop_processes([worker.process for worker in workers])
