"""Specializes and compiles launches for a GPU, which need not be present, and caches the results."""

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton

from tileweld.compat import triton_compiler, triton_launcher
from tileweld.compat.triton_compiler import ArgumentPath
from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.arguments import ConstexprInt, DynamicInt, TmaDescriptor
from tileweld.planning.layouts import get_element_span, is_view
from tileweld.planning.plan import Launch
from tileweld.planning.symbolic import Symbol, get_hint
from tileweld.runtime import loader
from tileweld.runtime.thread_pool import THREAD_COUNT, ThreadPool, compilation_pool
from tileweld.sizes import get_alignment

CONSTEXPR = "constexpr"
_TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "u1",
}
# Less than 2**31, so that the indices of a partly masked last tile cannot overflow either.
MIN_INT64_INDEX = 2**31 - 2**20
_SWITCH_INTERVAL_SECONDS = 2e-4

_compilations: dict[tuple[Any, ...], "Future[Any]"] = {}  # completed or running, by compilation key
_compilations_lock = threading.Lock()


class KernelSpecialization:
    """The argument types, constants and divisibility hints with which a launch is compiled.

    An `int` is a constant if it is 1. Otherwise the compiler knows only whether 8, 4 or 2 divides it, which is what
    vectorized loads need. If any tensor spans `MIN_INT64_INDEX` elements, every integer is 64-bit, and so is every
    index computed from one.

    Triton 3.6 can lose a constant in a nested tuple, unless a later field of the outer tuple is also constant.
    """

    def __init__(self, launch: Launch) -> None:
        self.constants: dict[ArgumentPath, Any] = {}
        self.divisors: dict[ArgumentPath, int] = {}
        self.runtime_arguments: list[Any] = []  # those that are not constant, with tuples flattened
        self._uses_int64 = any(
            get_element_span(view) >= MIN_INT64_INDEX or view.numel() >= MIN_INT64_INDEX for view in launch.get_views()
        )
        annotations = launch.kernel.fn.__annotations__
        self.types = tuple(
            (self._add_constant if CONSTEXPR in str(annotations.get(name)) else self._add_argument)((index,), value)
            for index, (name, value) in enumerate(zip(launch.kernel.arg_names, launch.arguments, strict=True))
        )

    def _add_constant(self, path: ArgumentPath, value: Any) -> str:
        value = value.specialize() if isinstance(value, Symbol) else value
        self.constants[path] = int(value) if isinstance(value, ConstexprInt) else value
        return CONSTEXPR

    def _add_argument(self, path: ArgumentPath, value: Any) -> Any:
        """Record `value`, and return its Triton type, or a tuple of types if it is a tuple."""
        if isinstance(value, tuple):
            return make_tuple_like(
                value, [self._add_argument((*path, index), item) for index, item in enumerate(value)]
            )
        type_name = self._specialize_leaf(path, value)
        if type_name != CONSTEXPR:
            self.runtime_arguments.append(value)
        return type_name

    def _specialize_leaf(self, path: ArgumentPath, value: Any) -> str:
        if is_view(value):
            if value.storage_offset() * value.itemsize % 16 == 0:
                self.divisors[path] = 16
            return "*" + _TRITON_TYPES[value.dtype]
        if isinstance(value, TmaDescriptor):
            return f"tensordesc<{_TRITON_TYPES[value.view.dtype]}{list(value.block)},{value.layout!r}>"
        if isinstance(hint := get_hint(value), float):
            return "fp32"
        if type(hint) is DynamicInt or (type(hint) is int and value != 1):
            if (divisor := hint.divisor if isinstance(hint, DynamicInt) else get_alignment(value)) > 1:
                self.divisors[path] = divisor
            return "i32" if not self._uses_int64 and -MIN_INT64_INDEX < value < MIN_INT64_INDEX else "i64"
        return self._add_constant(path, value)


def make_tuple_like(template: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """Return `items` as the named tuple class of `template`, or as a tuple."""
    return getattr(template, "_make", tuple)(items)


class CompilationJob:
    def __init__(
        self, launch: Launch, device: DeviceProperties, specialization: KernelSpecialization | None = None
    ) -> None:
        self.launch, self.device = launch, device
        self.specialization = specialization or KernelSpecialization(launch)
        self.key = _get_compilation_key(launch, device, self.specialization)

    def estimate_cost(self) -> tuple[bool, int]:
        """Return a sort key for compile time. Gluon GEMMs take longest, and more so with more epilogue arguments."""
        return self.launch.kernel.is_gluon(), len(self.specialization.runtime_arguments)

    def start(self) -> "Future[Any]":
        """Return the future of the kernel, not loaded. If it is new, return once its frontend has ended."""
        frontend_ended = threading.Event()
        with _compilations_lock:
            if (future := _compilations.get(self.key)) is not None:
                return future
            future = _compilations[self.key] = compilation_pool.submit(
                triton_compiler.compile_kernel,
                self.launch.kernel,
                self.specialization.types,
                self.specialization.constants,
                self.specialization.divisors,
                self.launch.options,
                self.device.arch,
                self.device.warp_size,
                frontend_ended.set,
            )
        future.add_done_callback(lambda future: frontend_ended.set())
        frontend_ended.wait()
        return future


def compile_launch(launch: Launch, device: DeviceProperties, specialization: KernelSpecialization | None = None) -> Any:
    """Return Triton's compiled kernel, loaded if `device` is present. Raise OutOfResources if it does not fit."""
    job = CompilationJob(launch, device, specialization)
    if (future := job.start()).exception():
        _compilations.pop(job.key, None)  # the cause may be transient, such as a full disk
    kernel = future.result()
    if kernel.metadata.shared > device.shared_memory_per_block:
        raise triton.OutOfResources(kernel.metadata.shared, device.shared_memory_per_block, "shared memory")
    if device.index is not None and kernel.function is None:
        loader.load_kernel(kernel, job.specialization.runtime_arguments, device.index)
    return kernel


def get_compiled_kernel_count() -> int:
    return sum(future.done() for future in list(_compilations.values()))


def compile_in_parallel(
    launches: list[Launch],
    device: DeviceProperties,
    while_compiling: Callable[[], None] = lambda: None,
    pop_prefetch_job: Callable[[], CompilationJob | None] = lambda: None,
) -> list["Future[Any]"]:
    """Return a completed future per launch. The two functions run on the calling thread, after the last frontend.

    Frontends hold the GIL, so they run one at a time, the costliest kernel's first. Triton's passes release it and
    ptxas is a subprocess, so those overlap, and meanwhile jobs from `pop_prefetch_job` start. No frontend runs after
    this returns: it would slow the caller's Python code, and Triton 3.6's replaces `warnings.filters`.
    """
    jobs = [CompilationJob(launch, device) for launch in launches]
    unique_jobs = {job.key: job for job in sorted(jobs, key=CompilationJob.estimate_cost, reverse=True)}
    launcher_types: set[tuple[str, ...]] = set()

    def start_launcher_build(job: CompilationJob) -> None:
        types = loader.get_launcher_types(job.specialization.runtime_arguments)
        if job.device.index is not None and job.key not in _compilations and types not in launcher_types:
            launcher_types.add(types)
            # The result is ignored: if this fails, loading raises the same error.
            pool.submit(triton_launcher.build_launcher, types, job.device.warp_size)

    with triton_launcher.launcher_module_lock, _configure_interpreter(), ThreadPool(THREAD_COUNT) as pool:
        for job in unique_jobs.values():
            start_launcher_build(job)
        futures = [job.start() for job in unique_jobs.values()]
        while_compiling()
        while not all(future.done() for future in futures) and (prefetch_job := pop_prefetch_job()):
            start_launcher_build(prefetch_job)
            prefetch_job.start()
        wait(futures)
    with ThreadPool(1) as pool:
        loads = {
            key: pool.submit(compile_launch, job.launch, device, job.specialization) for key, job in unique_jobs.items()
        }
    return [loads[job.key] for job in jobs]


@contextmanager
def _configure_interpreter() -> Iterator[None]:
    """Disable garbage collection and shorten the GIL's switch interval.

    Triton's frontend allocates so many objects that collections would take a quarter of its time. The later stages
    release the GIL for every file operation, and each time would wait the default 5 ms for another kernel's frontend.
    """
    was_enabled, switch_interval = gc.isenabled(), sys.getswitchinterval()
    gc.disable()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(switch_interval)
        if was_enabled:
            gc.enable()


def _get_compilation_key(
    launch: Launch, device: DeviceProperties, specialization: KernelSpecialization
) -> tuple[Any, ...]:
    mappings = (specialization.constants, specialization.divisors, launch.options)
    items = (tuple(mapping.items()) for mapping in mappings)
    return launch.kernel.fn, device.arch, device.index, specialization.types, *items


class ResourceUsage(NamedTuple):
    registers: int  # per thread
    spilled_bytes: int  # per thread
    shared: int  # bytes per block
    warps: int  # per block


def get_resource_usage(kernel: Any) -> ResourceUsage:
    registers, spilled_bytes = triton_compiler.get_register_usage(kernel)
    return ResourceUsage(registers, spilled_bytes, kernel.metadata.shared, kernel.metadata.num_warps)
