"""GPUs, allocators and threads other than the default ones."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME
from tests.offline import make_offline_plans
from tileweld.dispatch import operator
from tileweld.hardware.properties import ARCHITECTURES


@pytest.mark.parametrize(("capability", "reason"), [((7, 5), "the GPU is sm_75"), ((8, 0), None)])
def test_gpu_before_sm_80_falls_back(capability, reason, monkeypatch):
    monkeypatch.setattr(operator, "KERNEL_DEVICE_TYPE", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    class OnGpu(torch.Tensor):
        device = torch.device("cuda", 0)

    x = torch.randn(4, 4).as_subclass(OnGpu)
    actual = tw.ops.matmul.MatmulOperator(None, x, x).check_environment()
    assert actual == reason or actual.startswith(reason)


@pytest.mark.gpu
def test_explain_names_a_gpu_before_sm_80(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "sm_80 or later" in tw.explain(tw.linear, *CASES_BY_NAME["linear"].make_inputs()).calls[0].fallback


@pytest.mark.parametrize(
    ("arch", "uses_tf32"), [("gfx90a", False), ("gfx950", False), ("gfx1100", False), ("gfx942", True)]
)
def test_tf32_only_on_gpus_that_have_it(arch, uses_tf32, restore_fp32_precision):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    plans = make_offline_plans(
        CASES_BY_NAME["mlp"], dataclasses.replace(ARCHITECTURES["gfx942"], arch=arch), torch.float32
    )
    assert {choice.task.tf32 for plan in plans for choice in plan.choices if hasattr(choice.task, "tf32")} == {
        uses_tf32
    }


@pytest.mark.parametrize("name", ["missing", "a.b", "", "__wrapped__"])
def test_kernels_package_raises_attribute_error_for_a_missing_name(name):
    assert not hasattr(tw.kernels, name)


_THREAD_AFTER_MAIN = """
import threading, torch, tileweld as tw

def run_first_call():
    threading.main_thread().join()
    if torch.cuda.is_available():
        x = torch.ones(8, 64, device="cuda")
        print(tw.linear(x, x)[0, 0].item())
    else:
        from tileweld.runtime import compiler
        with compiler.ThreadPool(2) as pool:
            future = pool.submit(lambda: tw.linear(torch.ones(8, 64), torch.ones(8, 64)))
        print(future.result()[0, 0].item())

threading.Thread(target=run_first_call).start()
"""


def test_first_call_on_a_thread_that_outlives_the_main_thread():
    environment = os.environ | {"TILEWELD_AUTOTUNE": "quick"}
    result = subprocess.run([sys.executable, "-c", _THREAD_AFTER_MAIN], env=environment, capture_output=True, text=True)
    assert result.stdout == "64.0\n", result.stderr


_PLUGGABLE_ALLOCATOR = """
import ctypes, os, torch, tileweld as tw

driver, pointer, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p, ctypes.c_size_t

@ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
def allocate(byte_count, device, stream):
    address = pointer()
    driver.cuMemAlloc_v2(ctypes.byref(address), size(byte_count))
    return address.value

@ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)
def free(address, byte_count, device, stream):
    driver.cuMemFree_v2(pointer(address))

addresses = (ctypes.cast(function, pointer).value for function in (allocate, free))
torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
torch.cuda.synchronize()
x = torch.ones(8, 64, device="cuda")
with tw.tune("quick") as tuning:
    print(tw.softmax(x).sum().item(), len(tuning.sweeps), len(tw.explain(tw.softmax, x).calls), flush=True)
os._exit(0)  # the callbacks do not outlive the interpreter
"""


@pytest.mark.gpu
def test_tuning_with_a_pluggable_allocator(tmp_path):
    environment = os.environ | {"TILEWELD_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", _PLUGGABLE_ALLOCATOR], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.stdout == "8.0 1 1\n", result.stderr
