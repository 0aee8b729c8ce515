"""Backward's kernels compile while a forward call waits for its own. Triton's compiler is replaced by a stub."""

import collections
import contextlib
import gc
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME
from tests.fake_gpu import list_passes
from tests.offline import capture_call, get_grad_input_names
from tileweld.autotune import search
from tileweld.compat import triton_compiler
from tileweld.dispatch import bucket_planner, operator_plans, runner
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.planning.plan import Launch
from tileweld.runtime import compiler, launcher, prefetch, thread_pool

_DEVICE = ARCHITECTURES["sm_90"]
_TIMEOUT_SECONDS = 10


class StubCompiler:
    """`run_backend` stands for LLVM and ptxas. `started` has the options of each compilation, in order."""

    def __init__(self):
        self.started, self.run_backend = [], lambda options: None

    def compile_kernel(self, kernel, types, constants, divisors, options, arch, warp_size, on_frontend_end):
        self.started.append(options)
        on_frontend_end()
        self.run_backend(options)
        return SimpleNamespace(function=None, metadata=SimpleNamespace(shared=0))


@pytest.fixture
def stub(monkeypatch):
    stub = StubCompiler()
    monkeypatch.setattr(triton_compiler, "compile_kernel", stub.compile_kernel)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr(thread_pool.compilation_pool, "_semaphore", contextlib.nullcontext())
    monkeypatch.setattr(compiler, "_compilations", {})
    monkeypatch.setattr(prefetch, "_predictions", collections.deque())
    yield stub
    thread_pool.compilation_pool.join_threads()


def make_launch(name, argument_count=0):
    kernel = SimpleNamespace(fn=make_launch, arg_names=["sizes"], is_gluon=lambda: False)
    return Launch(kernel, (1, 1, 1), ((2,) * argument_count,), {"name": name}, None)


def predict_launches(*names):
    prefetch.add_prediction(compiler.CompilationJob(make_launch(name), _DEVICE) for name in names)


def compile_launches(*launches):
    return compiler.compile_in_parallel(list(launches), _DEVICE, pop_prefetch_job=prefetch.pop_job)


def block_until_predictions_end(stub, monkeypatch):
    """Keep every compilation in its backend until there is nothing left to prefetch."""
    exhausted, pop_job = threading.Event(), prefetch.pop_job
    monkeypatch.setattr(prefetch, "pop_job", lambda: pop_job() or exhausted.set())
    stub.run_backend = lambda options: exhausted.wait(_TIMEOUT_SECONDS)


@pytest.mark.parametrize("name", ["layer_norm", "linears", "mlp", "chunked_cross_entropy"])
def test_backward_is_compiled_after_forward_is_planned(stub, monkeypatch, name):
    for module in (bucket_planner, runner):
        monkeypatch.setattr(module, "get_device_properties", lambda device: _DEVICE)
    monkeypatch.setattr(search, "get_cache_key", lambda task, device: ("gpu", "triton", "task", "source"))
    monkeypatch.setattr(search, "_usability", {})
    monkeypatch.setattr(compiler.CompilationJob, "estimate_cost", lambda job: 0)
    planned_launches = []
    monkeypatch.setattr(launcher, "generate_launcher", lambda launches, *rest: planned_launches.extend(launches))
    block_until_predictions_end(stub, monkeypatch)
    call = capture_call(CASES_BY_NAME[name], torch.bfloat16, b=1, m=2048, k=768, n=3072)
    layout_call = call.with_tensors(operator_plans.get_layouts(call.get_tensors()))
    _, (_, plan_forward, _), (_, plan_backward, _) = list_passes(call)
    operator_plans.prefetch_backward(layout_call, None, get_grad_input_names(call))
    plan_forward(None)
    compiled_keys = set(compiler._compilations)
    planned_launches.clear()
    plan_backward(None)
    assert planned_launches
    assert {compiler.CompilationJob(launch, _DEVICE).key for launch in planned_launches} <= compiled_keys
    assert len(stub.started) == len(compiler._compilations)


def test_only_a_training_call_predicts_its_backward(monkeypatch):
    predictions = []
    monkeypatch.setattr(search, "lookup_config", lambda task, device: None)
    monkeypatch.setattr(prefetch, "add_prediction", predictions.append)
    input = torch.ones(4, 8, device="cuda" if torch.cuda.is_available() else "cpu")
    tw.softmax(input)
    assert not predictions
    tw.softmax(input.requires_grad_())
    assert [bool(list(jobs)) for jobs in predictions] == [True]


def test_task_that_needs_a_sweep_is_not_prefetched(stub, monkeypatch):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", "quick")
    monkeypatch.setattr(runner, "get_device_properties", lambda device: _DEVICE)
    monkeypatch.setattr(search, "lookup_config", lambda task, device: None)
    call = capture_call(CASES_BY_NAME["softmax"], torch.bfloat16, b=1, m=64, k=64)
    operator_plans.prefetch_backward(call.with_tensors(operator_plans.get_layouts(call.get_tensors())), None, ["input"])
    assert not list(prefetch._predictions.pop())


def test_call_does_not_wait_for_a_prefetched_backend_and_a_later_call_shares_it(stub):
    prefetch_started, call_returned = threading.Event(), threading.Event()

    def run_backend(options):
        if options["name"] == "backward":
            prefetch_started.set()
        assert (call_returned if options["name"] == "backward" else prefetch_started).wait(_TIMEOUT_SECONDS)

    stub.run_backend = run_backend
    predict_launches("backward")
    compile_launches(make_launch("forward"))[0].result()
    assert compiler.get_compiled_kernel_count() == 1
    compiler.compile_in_parallel([make_launch("backward")], _DEVICE, call_returned.set)[0].result()
    assert [options["name"] for options in stub.started] == ["forward", "backward"]


def test_frontends_run_by_cost_and_then_from_the_latest_prediction(stub, monkeypatch):
    block_until_predictions_end(stub, monkeypatch)
    predict_launches("earlier", "small")
    predict_launches("later")
    compile_launches(make_launch("small"), make_launch("large", argument_count=3))
    assert [options["name"] for options in stub.started] == ["large", "small", "later", "earlier"]


def test_prediction_is_not_evaluated_if_the_call_compiles_nothing(stub):
    compile_launches(make_launch("forward"))
    predict_launches("backward")
    compile_launches(make_launch("forward"))
    assert len(stub.started) == 1


def test_nothing_is_prefetched_on_two_cores(stub, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2))
    predict_launches("backward")
    assert prefetch.pop_job() is None


@pytest.mark.filterwarnings("error")
def test_prefetch_failure_is_raised_only_by_the_call_that_needs_the_kernel(stub, monkeypatch):
    block_until_predictions_end(stub, monkeypatch)
    wait_for_predictions = stub.run_backend

    def run_backend(options):
        if options["name"] == "backward":
            raise OSError("no space left")
        wait_for_predictions(options)

    stub.run_backend = run_backend
    predict_launches("backward")
    prefetch.add_prediction(map(int, ["a prediction that raises"]))
    compile_launches(make_launch("forward"))[0].result()
    with pytest.raises(OSError, match="no space left"):
        compiler.compile_launch(make_launch("backward"), _DEVICE)
    assert len(stub.started) == 2
    stub.run_backend = wait_for_predictions
    assert compiler.compile_launch(make_launch("backward"), _DEVICE)  # a failure is not cached


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_waits_for_running_compilations(stub):
    stub.run_backend = lambda options: time.sleep(0.1)
    future = compiler.CompilationJob(make_launch("backward"), _DEVICE).start()
    if (pid := os.fork()) == 0:
        os._exit(0 if future.done() else 1)
    assert os.waitpid(pid, 0)[1] == 0


def test_compilation_started_by_a_daemon_thread_is_joined_at_exit(stub):
    daemon_flags = []
    stub.run_backend = lambda options: daemon_flags.append(threading.current_thread().daemon)
    thread = threading.Thread(target=compile_launches, args=(make_launch("backward"),), daemon=True)
    thread.start()
    thread.join()
    assert daemon_flags == [False]


def test_interpreter_settings_are_restored(stub):
    expected = gc.isenabled(), sys.getswitchinterval()
    compile_launches(make_launch("forward"))
    assert (gc.isenabled(), sys.getswitchinterval()) == expected
