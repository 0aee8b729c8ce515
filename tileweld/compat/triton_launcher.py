"""Builds Triton's C launcher for a signature other than the kernel's own. See runtime/loader.py for why."""

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.runtime import driver

# Triton 3.6's launchers are C modules of one name, which Python loads into one module object. Without this lock, a
# thread that reads its launcher from that object while another thread loads one can get the wrong launcher.
launcher_module_lock = threading.Lock()
_driver_lock = threading.Lock()


class _EmptyMetadata(SimpleNamespace):
    def __getattr__(self, name: str) -> str:
        return ""


def _initialize_driver() -> None:
    """Triton's driver builds a C module on first use, which must happen only once."""
    with _driver_lock:
        driver.active  # noqa: B018


def _make_source(types: Iterable[str]) -> Any:
    return SimpleNamespace(signature=dict(enumerate(types)), constants={})


def build_launcher(types: tuple[str, ...], warp_size: int) -> None:
    """Fill Triton's cache for `load_kernel`. The C code depends only on these arguments, so no kernel is needed.

    Several threads can call this concurrently, while the thread that started them holds `launcher_module_lock`.
    """
    _initialize_driver()
    driver.active.launcher_cls(_make_source(types), _EmptyMetadata(warp_size=warp_size))


def load_kernel(kernel: Any, types: Iterable[str], device_index: int) -> None:
    """Load `kernel` with a launcher for `types`, and move its TMA metadata to `kernel.descriptor_formats`."""
    with launcher_module_lock, torch.cuda.device(device_index):
        _initialize_driver()
        if not hasattr(kernel, "descriptor_formats"):
            kernel.descriptor_formats = getattr(kernel.metadata, "tensordesc_meta", None) or []
            if kernel.descriptor_formats:
                kernel.metadata = kernel.metadata._replace(tensordesc_meta=None)
            kernel.src = _make_source(types)
        kernel._init_handles()


def get_launch_function(kernel: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return the function that launches `kernel`, and the extra arguments that it takes after the function handle.

    Triton 3.6's Python wrapper only adds those arguments and any scratch memory, and adds 50% to the launch's time.
    """
    run = kernel.run
    if (
        not triton.__version__.startswith("3.6.")
        or torch.version.hip
        or run.global_scratch_size
        or run.profile_scratch_size
    ):
        return run, ()
    return run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)


def make_tensor_map_encoder(descriptor_format: Any) -> Callable[[int, Sequence[int], Sequence[int]], Any]:
    """Return a function from a base address, a shape and strides to a `CUtensorMap`."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused_arguments = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)  # added after Triton 3.6

    def encode_tensor_map(address: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
        base = SimpleNamespace(data_ptr=lambda: address)
        descriptor = SimpleNamespace(base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False)
        return make_tensordesc_arg(descriptor, descriptor_format, *unused_arguments)[0]

    return encode_tensor_map
