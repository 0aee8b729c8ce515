"""Calls Triton's compiler with an explicit specialization and target, so that no GPU is needed."""

import re
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

type ArgumentPath = tuple[int, ...]  # a parameter's index, then an index for each level of nested tuples

_FRONTEND_STACK_SLOTS = 2**16

_frontend_lock = threading.Lock()


def compile_kernel(
    kernel: Any,
    types: tuple[Any, ...],
    constants: dict[ArgumentPath, Any],
    divisors: dict[ArgumentPath, int],
    options: dict[str, Any],
    arch: str,
    warp_size: int,
    on_frontend_end: Callable[[], None],
) -> Any:
    """Return Triton's `CompiledKernel`, not yet loaded. `types` has one item per parameter of `kernel`.

    `on_frontend_end` is not called if the kernel is in Triton's cache, or if the frontend raises.
    """
    source_class = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_class  # type: ignore[no-redef]
    if arch.startswith("sm_"):
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), warp_size)
    else:
        target = GPUTarget("hip", arch, warp_size)
    hints = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    source = source_class(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
    source.make_ir = _wrap_frontend(source.make_ir, on_frontend_end)
    # Without `debug`, the frontend generates overflow checks only for a later pass to delete them.
    return triton.compile(source, target, {"sanitize_overflow": options.get("debug", False)} | options)


def _wrap_frontend(make_ir: Callable[..., Any], on_end: Callable[[], None]) -> Callable[..., Any]:
    def run_frontend(*arguments: Any, **keywords: Any) -> Any:
        # Python's parser is not thread-safe in every version. The lock costs nothing, as the frontend holds the GIL.
        with _frontend_lock:
            module = make_ir(*arguments, **keywords)
        on_end()
        return module

    # CPython maps and unmaps a 16 KiB chunk of frames whenever the frontend's recursion crosses a chunk's end,
    # thousands of times per kernel. For a frame of 512 KiB it maps 1 MiB, whose remainder holds the whole recursion.
    run_frontend.__code__ = run_frontend.__code__.replace(co_stacksize=_FRONTEND_STACK_SLOTS)
    return run_frontend


def get_register_usage(kernel: Any) -> tuple[int, int]:
    """Return (registers, spilled bytes) per thread, from the driver if `kernel` is loaded and else from its cubin."""
    if kernel.function is not None:
        return kernel.n_regs, 4 * kernel.n_spills
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled_bytes = (int(re.findall(rf"\b{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    return registers, spilled_bytes
