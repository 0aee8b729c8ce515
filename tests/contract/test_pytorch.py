"""Rules 9 to 12 of docs/numerics.md, for every operator."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tileweld as tw
from tests.cases import CASES_BY_NAME, COMPILE_BACKEND, DEVICE
from tests.checks import (
    OpRecorder,
    assert_accurate,
    assert_identical,
    assert_within_contract,
    capture_saved_tensors,
    evaluate,
    make_grad_outputs,
    make_leaves,
    to_float64,
)
from tests.offline import make_offline_plans
from tileweld.dispatch import records
from tileweld.dispatch.operator import as_tuple
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.runtime.compiler import KernelSpecialization


def test_backward_modifies_no_tensor_and_can_run_twice(case):
    tensors = make_leaves(case.make_inputs(torch.bfloat16))
    grads = make_grad_outputs(case.reference, tensors)
    outputs, saved = capture_saved_tensors(case.function, tensors)
    unmodified = [*tensors, *grads, *outputs, *saved]
    snapshots = [tensor.detach().clone() for tensor in unmodified]
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    assert_identical(*(torch.autograd.grad(outputs, trained, grads, retain_graph=True) for _ in range(2)))
    assert_identical(unmodified, snapshots)


def test_frozen_inputs_cost_no_gradient_work(case):
    tensors = case.make_inputs(torch.bfloat16)
    grads = make_grad_outputs(case.reference, tensors)
    indices = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point()]

    def get_backward_bytes(grad_indices):
        with records.record_calls() as calls:
            evaluate(case.function, tensors, grads, grad_indices)
        return sum(call.min_bytes for call in calls[1:])

    total_bytes = get_backward_bytes(indices)
    for index in indices if len(indices) > 1 else ():
        assert_accurate(case.function, case.reference, tensors, grads, grad_indices=[index])
        assert get_backward_bytes([index]) < total_bytes


@pytest.mark.parametrize("name", ["add_norm", "linears", "rope"])
def test_output_gradient_reaches_only_its_dependencies(name):
    case = CASES_BY_NAME[name]
    tensors = case.make_inputs()

    def get_dependencies(function):
        requires_grad = [
            [output.requires_grad for output in function(*make_leaves(tensors, [index]))]
            for index in range(len(tensors))
        ]
        inputs = make_leaves(tensors)
        return requires_grad, [
            torch.autograd.grad(output.sin().sum(), inputs, retain_graph=True, allow_unused=True)
            for output in function(*inputs)
        ]

    torch.testing.assert_close(get_dependencies(case.function), get_dependencies(case.reference), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_grad_saves_no_tensor(case, mode):
    tensors = make_leaves(case.make_inputs(torch.bfloat16))
    with mode():
        outputs, saved = capture_saved_tensors(case.function, tensors)
        exact, expected = as_tuple(case.reference(*to_float64(tensors))), as_tuple(case.reference(*tensors))
    assert not saved
    assert all(
        not output.requires_grad and output.is_inference() == (mode is torch.inference_mode) for output in outputs
    )
    assert_within_contract(outputs, expected, exact)


def test_output_can_be_modified_in_place(case):
    output = as_tuple(case.function(*make_leaves(case.make_inputs(torch.bfloat16))))[0]
    assert output.mul_(2).requires_grad


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_matches_pytorch(case, input_dtype):
    first, *others = case.make_inputs()
    tensors = [first.to(input_dtype), *others]
    function, reference = map(torch.autocast(DEVICE, torch.bfloat16), (case.function, case.reference))
    grads = make_grad_outputs(reference, tensors)
    actual, expected = evaluate(function, tensors, grads), evaluate(reference, tensors, grads)
    assert_within_contract(actual, expected, evaluate(case.reference, to_float64(tensors), grads))


def test_scaled_gradients_are_accurate_and_overflow_propagates(case):
    tensors = case.make_inputs(torch.float16)
    grads = [grad * 256 for grad in make_grad_outputs(case.reference, tensors)]
    assert_accurate(case.function, case.reference, tensors, grads)
    grads[0].view(-1)[0] = torch.inf  # an overflow must reach the gradient scaler
    assert not evaluate(case.function, tensors, grads)[len(grads)].isfinite().all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_gradients_are_identical(case, reentrant):
    tensors = case.make_inputs(torch.bfloat16)
    grads = make_grad_outputs(case.reference, tensors)
    inputs = make_leaves(tensors)
    torch.autograd.backward(checkpoint(case.function, *inputs, use_reentrant=reentrant), grads)
    actual = [tensor.grad for tensor in inputs if tensor.requires_grad]
    assert_identical(actual, evaluate(case.function, tensors, grads)[len(grads) :])


def test_torch_compile_does_not_recompile_for_a_new_row_count(case):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *tensors: case.function(*tensors), fullgraph=True, dynamic=True, backend=COMPILE_BACKEND
    )
    for row_count, stance in ((19, "default"), (23, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_accurate(compiled, case.reference, case.make_inputs(torch.bfloat16, m=row_count))


@pytest.mark.cpu
@pytest.mark.timeout(200)
def test_inductor_compiles_a_new_op_after_many_residual_blocks():
    def run_blocks(x, weight):
        for _ in range(30):
            x = tw.linear(x, weight, residual=x)
        return tw.softmax(x)

    tensors = torch.randn(4, 16), torch.randn(16, 16) / 100
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_identical([torch.compile(run_blocks, fullgraph=True)(*tensors)], [run_blocks(*tensors)])


def test_registered_op_passes_opcheck(case):
    with OpRecorder() as recorder:
        case.function(*make_leaves(case.make_inputs()))
    ((function, arguments),) = recorder.calls
    assert set(torch.library.opcheck(function, arguments).values()) == {"SUCCESS"}


def test_concurrent_threads_get_identical_values(case):
    tensors = case.make_inputs(torch.bfloat16)
    run = functools.partial(evaluate, case.function, tensors, make_grad_outputs(case.reference, tensors))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(run), pool.submit(run)
    assert_identical(first.result(), second.result())
    assert_identical(first.result(), run())


@pytest.mark.gpu
def test_kernels_use_the_current_stream_without_synchronization(case):
    tensors = case.make_inputs(torch.bfloat16)
    grads = make_grad_outputs(case.reference, tensors)
    expected = evaluate(case.function, tensors, grads)
    delayed_input, stream = torch.zeros_like(tensors[0]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would run before the copy
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = evaluate(case.function, [delayed_input.copy_(tensors[0]), *tensors[1:]], grads)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_identical(actual, expected)


@pytest.mark.gpu
def test_first_call_can_be_captured_in_a_cuda_graph(case, monkeypatch):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", "quick")
    tensors = case.make_inputs(torch.bfloat16)
    grads = make_grad_outputs(case.reference, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = evaluate(case.function, tensors, grads)
    tensors[0].normal_()
    graph.replay()
    assert_within_contract(
        captured, evaluate(case.reference, tensors, grads), evaluate(case.reference, to_float64(tensors), grads)
    )


@pytest.mark.cpu
@pytest.mark.compile_matrix
def test_new_row_counts_need_few_compiles_and_sweeps(case):
    row_counts = sorted({1, 2, 3, 4, 8, 16, 32, 64, *torch.randint(1, 8193, (96,)).tolist(), *range(5, 1000, 10)})
    keys, variants = {}, {}
    for row_count in row_counts:
        for plan in make_offline_plans(case, ARCHITECTURES["sm_90"], b=1, h=1, m=row_count, k=512, n=1024):
            for choice in plan.choices:
                name, _, *layouts = choice.task.get_tuning_key().split()
                keys.setdefault((name, *layouts), set()).add(choice.task.get_tuning_key())
            for launch in plan.launches:
                specialization = KernelSpecialization(launch)
                variant = str((specialization.types, specialization.constants, specialization.divisors, launch.options))
                variants.setdefault(launch.kernel.fn, set()).add(variant)
    gemm_count = max(sum(word in ("nk", "kn", "kk", "hkn") for word in case.shapes.split()), 1)
    # A chunked loss has a second logits GEMM: backward recomputes them by chunks of classes.
    gemm_count += case.name in ("chunked_cross_entropy", "per_token_cross_entropy")
    assert max(map(len, keys.values())) <= 14 * gemm_count
    assert max(map(len, variants.values())) <= 40 * gemm_count
