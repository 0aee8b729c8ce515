"""Each kernel gets the launcher for its own signature, although kernels compile in parallel."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import torch

from tileweld.compat import triton_compiler, triton_launcher
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.plan import Launch
from tileweld.runtime import compiler

_DEVICE = replace(ARCHITECTURES["sm_90"], index=0)


def _make_launch(argument_count):
    kernel = SimpleNamespace(fn=_make_launch, arg_names=["sizes"], is_gluon=lambda: False)
    return Launch(kernel, (1, 1, 1), ((DynamicInt(2),) * argument_count,), {}, None)


def test_launcher_is_built_once_during_compilation(monkeypatch):
    built, started = [], threading.Event()

    def compile_after_launcher(*arguments):
        assert started.wait(10)
        return SimpleNamespace(function=1, metadata=SimpleNamespace(shared=0))

    def build_launcher(source, metadata):
        built.append((len(source.signature), metadata.warp_size))
        started.set()

    monkeypatch.setattr(triton_launcher, "driver", SimpleNamespace(active=SimpleNamespace(launcher_cls=build_launcher)))
    monkeypatch.setattr(compiler, "_compilations", {})
    monkeypatch.setattr(triton_compiler, "compile_kernel", compile_after_launcher)
    launches = [_make_launch(3)._replace(options={"num_warps": warps}) for warps in (1, 2, 4)]
    for _ in range(2):
        assert [future.result().function for future in compiler.compile_in_parallel(launches, _DEVICE)] == [1, 1, 1]
    assert built == [(3, 32)]


def test_concurrent_loads_do_not_swap_launchers(monkeypatch):
    module = SimpleNamespace()

    def build_launcher(source, metadata):
        """As in Triton 3.6: every launcher is loaded into the same module object, and then read from it."""
        module.launch = len(source.signature)
        time.sleep(0.002)
        return module.launch

    class FakeCompiledKernel:
        function, metadata = None, SimpleNamespace(shared=0)

        def _init_handles(self):
            self.function = build_launcher(self.src, self.metadata)

    monkeypatch.setattr(triton_launcher, "driver", SimpleNamespace(active=SimpleNamespace(launcher_cls=build_launcher)))
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(compiler, "_compilations", {})
    monkeypatch.setattr(triton_compiler, "compile_kernel", lambda *arguments: FakeCompiledKernel())
    launches = [_make_launch(argument_count) for argument_count in range(1, 25)]
    with ThreadPoolExecutor(1) as executor:
        serial_futures = [executor.submit(compiler.compile_launch, launch, _DEVICE) for launch in launches[16:]]
        parallel_futures = compiler.compile_in_parallel(launches[:16], _DEVICE)
    assert [future.result().function for future in (*parallel_futures, *serial_futures)] == list(range(1, 25))
