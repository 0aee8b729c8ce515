"""Rule 12: a new batch size or sequence length reuses a plan, and gets the results of a plan made for it alone."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.cases import CASES_BY_NAME, COMPILE_BACKEND
from tests.checks import assert_identical, evaluate, make_grad_outputs
from tests.fake_gpu import FakeGpu, list_passes
from tests.offline import capture_call
from tileweld.autotune import search
from tileweld.dispatch import buckets
from tileweld.planning import plan_cache
from tileweld.planning.task import Task


@pytest.fixture
def fixed_configurations(monkeypatch):
    """Keep the first ranking for each tuning key, as the user's cache keeps a choice between processes."""
    rank_configs, rankings = Task.rank_configs, {}

    def get_ranking(task, device):
        key = device.max_workspace_bytes, task.get_tuning_key(), *task.get_candidates(device)
        if key not in rankings:
            rankings[key] = rank_configs(task, device)
        return list(rankings[key])

    monkeypatch.setattr(Task, "rank_configs", get_ranking)


def _make_arguments(case, **sizes):
    tensors = case.make_inputs(torch.bfloat16, **sizes)
    return tensors, make_grad_outputs(case.reference, tensors)


@pytest.mark.usefixtures("fixed_configurations", "guarded_buffers")
def test_new_shape_gets_the_bits_of_a_fresh_process(case):
    for batch_size, length in ((2, 17), (3, 19)):
        evaluate(case.function, *_make_arguments(case, b=batch_size, m=length))
    arguments = _make_arguments(case, b=2, m=27)
    actual = evaluate(case.function, *arguments)
    plan_cache.clear_plan_caches()
    assert_identical(actual, evaluate(case.function, *arguments))


@pytest.mark.gpu
@pytest.mark.usefixtures("fixed_configurations")
def test_new_large_shapes_get_the_bits_of_a_fresh_process(case):
    """At these sizes Hopper's kernels run, whose TMA descriptors depend on the length."""
    all_arguments = [_make_arguments(case, b=4, m=length, k=512, n=1024) for length in (300, 402, 410, 511, 257)]
    results = [evaluate(case.function, *arguments) for arguments in all_arguments]
    for actual, arguments in zip(results, all_arguments, strict=True):
        plan_cache.clear_plan_caches()
        assert_identical(actual, evaluate(case.function, *arguments))


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def test_shared_plan_makes_the_driver_calls_of_the_exact_plan(case, dtype, monkeypatch):
    gpu, shared_count = FakeGpu(monkeypatch), 0
    for batch_size, length in ((4, 300), (3, 408), (4, 312), (3, 416), (4, 301), (5, 264)):
        for key, plan_pass, input_count in _list_passes(case, dtype, b=batch_size, m=length):
            if (run := buckets.find_runner(key)) is None:
                plan_pass(key)
            else:
                assert gpu.trace_runner(run, input_count) == gpu.trace_runner(plan_pass(None), input_count)
                shared_count += 1
    assert shared_count > 0


@pytest.mark.cpu
def test_bucket_needs_few_plans(case, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    for length in random.Random(0).sample(range(257, 513), 128):
        for key, plan_pass, _ in _list_passes(case, torch.bfloat16, b=4, m=length):
            if buckets.find_runner(key) is None:
                plan_pass(key)
    assert gpu.plan_count <= 3 * 20  # for three passes; most operators need two to four each


def _list_passes(case, dtype, **sizes):
    call = capture_call(case, dtype, k=768, n=2048, **sizes)
    if getattr(call, "working_bytes", 2**30) < 2**30:  # in CASES, this option depends on the length
        call = replace(call, working_bytes=2**21)
    return list_passes(call)


@pytest.mark.usefixtures("fixed_configurations")
def test_compiled_function_shares_plans_between_lengths():
    case = CASES_BY_NAME["gated_mlp"]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *tensors: case.function(*tensors), fullgraph=True, dynamic=True, backend=COMPILE_BACKEND
    )
    for length in (21, 23):
        evaluate(compiled, *_make_arguments(case, m=length))
    arguments = _make_arguments(case, m=22)
    with mock.patch.object(search, "make_plan", side_effect=AssertionError("planned again")):
        actual = evaluate(compiled, *arguments)
    plan_cache.clear_plan_caches()
    assert_identical(actual, evaluate(compiled, *arguments))
