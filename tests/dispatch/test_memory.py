"""A call that fits in memory with PyTorch fits with Tileweld, and the fused loss never peaks above PyTorch's."""

import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE, compute_head_loss
from tests.checks import assert_accurate, evaluate, make_grad_outputs, make_leaves, make_random
from tests.offline import make_cost_model_plan
from tileweld.dispatch import bucket_planner, operator_plans, records, runner
from tileweld.hardware.properties import ARCHITECTURES, MIB, get_device_properties
from tileweld.kernels.gemm import copies
from tileweld.ops.linear import LinearOperator
from tileweld.ops.linear_cross_entropy import WORKING_BYTES, LinearCrossEntropyOperator
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.loss_strategy import LossFootprint, LossStrategy
from tileweld.runtime import launcher


@pytest.fixture
def plan_peaks(monkeypatch):
    """Plan for an H100, which need not be present, and list the peak bytes of each plan."""
    peaks = []

    def record_peak(key, layouts, make_request, *arguments):
        workspace_bytes = get_device_properties(torch.device("cpu")).max_workspace_bytes
        h100, request = (
            dataclasses.replace(ARCHITECTURES["sm_90"], max_workspace_bytes=workspace_bytes),
            make_request(layouts),
        )
        plan = runner.make_plans(request, h100, make_cost_model_plan)[-1]
        peaks.append(launcher.get_peak_bytes(plan, request.inputs, request.outputs))

    monkeypatch.setattr(bucket_planner, "make_runner", record_peak)
    return peaks


def _to_layout_call(call):
    return call.with_tensors(operator_plans.get_layouts(call.get_tensors()))


@pytest.mark.cpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("feature_count", "class_count", "dtype", "working_bytes"),
    [
        (4096, 128256, torch.bfloat16, WORKING_BYTES),
        (4097, 32001, torch.float16, 64 * MIB),
        (768, 50257, torch.float32, WORKING_BYTES),
        (4096, 1000, torch.bfloat16, 4 * MIB),
    ],
)
@pytest.mark.parametrize("token_count", [1, 100, 1280, 2500, 3900, 8192])
def test_loss_plan_peaks_below_pytorch(
    plan_peaks, token_count, feature_count, class_count, dtype, working_bytes, reduction
):
    x, weight = (allocate_temporary((row_count, feature_count), dtype) for row_count in (token_count, class_count))
    options = -100, reduction, 0.0, None, working_bytes, "input linear_weight"
    call = LinearCrossEntropyOperator(
        None, x, weight, None, allocate_temporary((token_count,), torch.int64), None, *options
    )
    loss, *saved = call.allocate_outputs(True)
    operator_plans.plan_forward(_to_layout_call(call), None, training=True, key=None)
    forward_peak = plan_peaks[-1]
    operator_plans.plan_backward(
        _to_layout_call(call), (loss, *call.get_tensors(), *saved), ["input", "linear_weight"], None
    )
    peak = max(forward_peak, plan_peaks[-1] + sum(tensor.nbytes for tensor in saved))
    logits_bytes = token_count * class_count * dtype.itemsize
    padding_bytes = token_count * 64 * dtype.itemsize + 1024
    assert peak <= max(3 * logits_bytes, logits_bytes + x.nbytes + weight.nbytes) + padding_bytes


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "softcap": 3.0, "weight": True}], ids=["default", "all"]
)
@pytest.mark.parametrize(
    ("reduction", "saved_names"),
    [("mean", ("statistics", "input")), ("sum", ("statistics",)), ("none", ("statistics",))],
)
@pytest.mark.parametrize("class_count", [45, 333])
def test_loss_gradients_by_class_chunks(class_count, reduction, saved_names, options, monkeypatch, guarded_buffers):
    monkeypatch.setattr(LossFootprint, "select_strategy", lambda *_, **__: LossStrategy(saved_names, True))
    tensors = CASES_BY_NAME["linear_cross_entropy"].make_inputs(torch.bfloat16, b=1, m=9, n=class_count)
    weight = make_random(class_count, dtype=torch.float32).abs() if options else None
    options = options | {"reduction": reduction, "weight": weight}

    def compute_expected(x, *others):
        return compute_head_loss(
            x, *others, **options | {"weight": weight if x.itemsize < 8 or weight is None else weight.double()}
        )

    assert_accurate(
        functools.partial(tw.linear_cross_entropy, working_bytes=9 * class_count, **options), compute_expected, tensors
    )


def test_loss_gradient_of_a_transposed_weight():
    x, weight, target, bias = CASES_BY_NAME["linear_cross_entropy"].make_inputs(torch.bfloat16)
    assert_accurate(tw.linear_cross_entropy, compute_head_loss, [x, weight.T.contiguous().T, target, bias])


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("token_count", [16, 640, 1280, 4096])
def test_loss_peaks_below_pytorch(token_count, reduction, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    x, weight = make_leaves([make_random(token_count, 2048, dtype=dtype) / 32, make_random(32000, 2048, dtype=dtype)])
    target, peaks, gradients = torch.randint(32000, (token_count,), device=DEVICE), [], []
    for compute_loss in (
        lambda: tw.linear_cross_entropy(x, weight, target, reduction=reduction, working_bytes=64 * MIB),
        lambda: F.cross_entropy(F.linear(x, weight), target, reduction=reduction),
    ):
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = compute_loss().sum()
            gradients.append([gradient.cpu() for gradient in torch.autograd.grad(loss, (x, weight))])
            del loss
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert peaks[0] <= peaks[1] + 4096
    for actual, expected in zip(gradients[0], gradients[-1], strict=True):
        assert (actual - expected).float().norm() < 0.03 * expected.float().norm()


@pytest.mark.cpu
def test_out_of_memory_retries_without_padded_copies(monkeypatch):
    def make_limited_allocator(device):
        def allocate(shape, strides, dtype):
            if len(shape) == 1:  # temporaries are flat
                raise torch.OutOfMemoryError
            return torch.empty_strided(shape, strides, dtype=dtype)

        return allocate

    monkeypatch.setattr(copies, "_MIN_COPY_FLOPS", 0)
    tensors = [make_random(130, 67), make_random(131, 67)]
    assert "pointwise_kernel" in str(tw.explain(tw.linear, *tensors))
    monkeypatch.setattr(launcher, "get_allocator", make_limited_allocator)
    assert_accurate(tw.linear, F.linear, tensors)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"), [(512, 4097, 16385, torch.bfloat16), (4096, 4096, 4096, torch.float32)]
)
def test_deterministic_plan_has_a_bounded_workspace(plan_peaks, m, k, n, dtype):
    call = LinearOperator(
        None, allocate_temporary((m, k), dtype), allocate_temporary((n, k), dtype), *[None] * 6, 0.0, None
    )
    operator_plans.plan_forward(_to_layout_call(call), None, training=False, key=None)
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        operator_plans.plan_forward(_to_layout_call(call), None, training=False, key=None)
    assert plan_peaks[1] <= m * n * dtype.itemsize + 32 * MIB < plan_peaks[0]


@contextlib.contextmanager
def limit_gpu_memory(extra_bytes):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + extra_bytes) / torch.cuda.mem_get_info()[1]
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("linear", {"m": 512, "k": 4097, "n": 16385}, torch.bfloat16),
        ("linear", {"m": 4096, "k": 4096, "n": 4096}, torch.float32),
        ("matmul", {"m": 8192, "k": 4104, "n": 4104}, torch.bfloat16),
        ("gated_mlp", {"m": 2048, "k": 2048, "n": 4096}, torch.float32),
    ],
)
def test_call_fits_where_pytorch_fits(name, sizes, dtype):
    case = CASES_BY_NAME[name]
    tensors = case.make_inputs(dtype, b=1, **sizes)
    grads = make_grad_outputs(case.reference, tensors)
    expected = [value.cpu() for value in evaluate(case.reference, tensors, grads)]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    evaluate(case.reference, tensors, grads)
    with limit_gpu_memory(torch.cuda.max_memory_reserved() - before + 24 * MIB), records.record_calls() as calls:
        actual = [value.cpu() for value in evaluate(case.function, tensors, grads)]
    assert all(isinstance(call, records.KernelCall) for call in calls)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).float().norm() < tolerance * reference.float().norm()
