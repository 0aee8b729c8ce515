"""bf16x6 emulation of float32, on the generic and the sm90 kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.checks import assert_accurate, make_random
from tests.offline import make_offline_plans
from tileweld.dispatch import runner
from tileweld.hardware.properties import ARCHITECTURES, get_device_properties
from tileweld.kernels import fused_mlp, pointwise
from tileweld.kernels.epilogue import Epilogue
from tileweld.kernels.gemm import GemmTask, bf16x6
from tileweld.kernels.gemm.generic import bf16x6 as generic_bf16x6
from tileweld.kernels.gemm.sm90 import bf16x6 as sm90_bf16x6
from tileweld.kernels.gemm.sm90 import config as sm90
from tileweld.ops.linear_cross_entropy import LinearCrossEntropyOperator
from tileweld.planning.layouts import allocate_temporary, to_meta_tensor

FLOAT32_MAX = torch.finfo(torch.float32).max
SM90 = pytest.param("sm90", marks=pytest.mark.gpu)


def test_bf16x6_split_is_exact():
    values = (torch.randn(4096) * torch.logspace(-45, 32, 4096)).to(DEVICE)
    values[0] = 0
    source, outs = to_meta_tensor(values), [allocate_temporary(values.shape, torch.bfloat16) for _ in range(3)]

    def build_plan(plan):
        pointwise.plan_pointwise(plan, source, outs[0], Epilogue(sm90_bf16x6.SPLIT, middle=outs[1], low=outs[2]))

    run = runner.make_runner(runner.PlanRequest("split", build_plan, [source], outs), values.device)
    components = torch.stack(run(values))
    assert torch.equal(components.double().sum(0) / 2**16, values.double())


def test_bf16x6_splits_weight_once_and_logits_per_chunk():
    case, sizes = CASES_BY_NAME["chunked_cross_entropy"], {"b": 1, "m": 16384, "k": 1024, "n": 8192}
    inference, training, _ = make_offline_plans(case, ARCHITECTURES["sm_90"], torch.float32, **sizes)

    def list_split_shapes(plan):
        tasks = (choice.task for choice in plan.choices if isinstance(choice.task, pointwise.PointwiseTask))
        return [tuple(task.input.shape) for task in tasks if task.epilogue.op is sm90_bf16x6.SPLIT]

    chunk_count = [launch.kernel.fn.__name__ for launch in training.launches].count("cross_entropy_kernel")
    assert list_split_shapes(inference).count((8192, 1024)) == list_split_shapes(training).count((8192, 1024)) == 1
    assert sum(n == 8192 for _, n in list_split_shapes(training)) == chunk_count > 1


@pytest.fixture(params=["generic", SM90])
def kernel(request):
    return request.param


@pytest.fixture
def split_k():
    return False


@pytest.fixture
def force_bf16x6(kernel, split_k, monkeypatch):
    """Restrict each GEMM to bf16x6 on `kernel`, and to `split_k` unless that is None. Fail if no GEMM had a match."""
    if DEVICE == "cuda" and get_device_properties(torch.device("cuda", 0)).arch != "sm_90":
        pytest.skip("needs Hopper")
    get_all_candidates, selected = GemmTask.get_candidates, []

    def get_bf16x6_candidates(task, device):
        configs = (sm90_bf16x6 if kernel == "sm90" else generic_bf16x6).get_candidates(task, device)
        configs = [config for config in configs if config.estimate_time(task, device) < math.inf]
        preferred = [config for config in configs if split_k in (None, bool(config.split_k_waves))]
        selected.extend(preferred)
        return preferred or configs or get_all_candidates(task, device)

    monkeypatch.setattr(GemmTask, "get_candidates", get_bf16x6_candidates)
    monkeypatch.setattr(sm90, "_MIN_FLOPS", 0)
    # The operand copies would exceed the loss's memory limit.
    monkeypatch.setattr(LinearCrossEntropyOperator, "get_max_peak_bytes", lambda *_, **__: math.inf)
    monkeypatch.setattr(fused_mlp.FusedMlpForward, "get_strategies", lambda task: {"unfused": task.plan_unfused})
    yield
    assert selected


def make_operands(*shapes):
    return [make_random(*shape, dtype=torch.float32) for shape in shapes]


@pytest.mark.parametrize("name", ["linears", "mlp", "gated_mlp", "linear_cross_entropy"])
def test_bf16x6_operators_are_accurate(name, kernel, force_bf16x6, guarded_buffers):
    case, sizes = (
        CASES_BY_NAME[name],
        {"m": 300, "k": 136, "n": 264} if kernel == "sm90" else {"m": 20, "k": 72, "n": 136},
    )
    assert_accurate(case.function, case.reference, case.make_inputs(b=1, **sizes))


@pytest.mark.parametrize("kernel", [SM90])
def test_bf16x6_loss_chunks_share_split_weight(force_bf16x6, guarded_buffers):
    case = CASES_BY_NAME["chunked_cross_entropy"]
    assert_accurate(case.function, case.reference, case.make_inputs(b=1, m=300, k=136, n=264))


@pytest.mark.parametrize("split_k", [False, True])
def test_bf16x6_segments_are_accurate_at_any_scale(force_bf16x6, guarded_buffers):
    k = 264 if DEVICE == "cuda" else 128
    x, *weights = make_operands((20, k), (k, k), (40, k), (24, k))
    for scale in (1, 1e-35):
        tensors = [x * scale, *(weight / scale for weight in weights)]
        assert_accurate(
            lambda x, *ws: tw.linears(x, ws), lambda x, *ws: tuple(x @ w.T for w in ws), tensors, grad_indices=[0]
        )


def test_bf16x6_b_up_is_accurate_with_huge_weights(force_bf16x6):
    x, gate, up, down = make_operands((20, 72), (136, 72), (136, 72), (72, 136))

    def compute_reference(x, gate, up, down):
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    assert_accurate(tw.gated_mlp, compute_reference, [x * 1e-35, gate * 1e34, up * 1e34, down], grad_indices=[])


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "split_k"),
    [
        ((131, 33), (33, 67), False),
        ((21, 520), (520, 136), False),
        ((67, 9001 if DEVICE == "cuda" else 301), (9001 if DEVICE == "cuda" else 301, 19), True),
        pytest.param((2500, 200), (200, 2312), False, marks=pytest.mark.gpu),
        *(
            pytest.param(a_shape, (3, 520, 40), split_k, marks=pytest.mark.gpu)
            for a_shape in ((3, 72, 520), (72, 520))
            for split_k in (False, True)
        ),
    ],
)
def test_bf16x6_is_accurate_for_any_sign_and_scale(a_shape, b_shape, force_bf16x6, guarded_buffers):
    a, b = make_operands(a_shape, b_shape)
    b = b.mT.contiguous().mT if a_shape[0] < 32 else b
    assert_accurate(tw.matmul, torch.matmul, [a, b])
    for a_scale, b_scale in ((1e-44, 1e30), (1e25, 1e-40), (1e-15, 1e-15), (1e-22, 1e-20), (1e36, 1e-42)):
        assert_accurate(tw.matmul, torch.matmul, [a * a_scale, b * b_scale], grad_indices=[])
    for scale in (1, 1e15):
        assert_accurate(tw.matmul, torch.matmul, [(a.abs() + 1) * scale, (b.abs() + 1) * scale], grad_indices=[])


@pytest.mark.parametrize(("minimum", "spread"), [(1, 1e-3), (1, 0.3), (1.7, 0.3), (2**48, 1e13), (2**63.99, 1e16)])
def test_bf16x6_is_accurate_for_single_product(minimum, spread, force_bf16x6):
    a, b = (minimum + spread * torch.rand(shape, device=DEVICE) for shape in ((64, 64), (64,)))
    assert_accurate(tw.matmul, torch.matmul, [a, b.diag()], grad_indices=[])


@pytest.mark.parametrize(("max_exponent", "maximum"), [(28, 1e28), (38, FLOAT32_MAX)])
def test_bf16x6_identity_matmul_is_exact(max_exponent, maximum, force_bf16x6):
    a = torch.randn(64, 64, device=DEVICE).sign() * torch.logspace(-45, max_exponent, 64 * 64, device=DEVICE).view(
        64, 64
    )
    a[0, :2] = torch.tensor([maximum, -maximum])
    identity = torch.eye(64, device=DEVICE)
    assert torch.equal(tw.matmul(a, identity), a)
    assert torch.equal(tw.matmul(identity, a), a)


def test_bf16x6_preserves_position_and_sign_of_infinities(force_bf16x6):
    a, b = make_operands((136, 72), (72, 136))
    a[3, 5], a[8, 1], b[5, 7], b[5, 9], b[5, 11], b[5, 13] = torch.inf, torch.nan, -torch.inf, 0, 2, -1e-42
    torch.testing.assert_close(tw.matmul(a, b), a @ b, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("split_k", [False, True])
@pytest.mark.parametrize("scale", [1, 1e35])
def test_bf16x6_nonfinite_inputs_in_every_row_propagate_as_in_float64(scale, force_bf16x6):
    a, b = make_operands((72, 264), (264, 72))
    a, b, values = a * scale, b / 1024, torch.tensor([torch.inf, -torch.inf, torch.nan, 0, 1e-45], device=DEVICE)
    indices = torch.arange(72, device=DEVICE)
    a[indices, indices % 7 * 37] = values[indices % 5]
    b[indices % 8 * 37, indices] = values[indices % 5].roll(3)
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(tw.matmul(a, b), expected, rtol=0, atol=1e-6 * scale, equal_nan=True)


@pytest.mark.cpu
@pytest.mark.parametrize("kernel", ["generic"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bf16x6_nonfinite_inputs_need_no_float32_recomputation(value, force_bf16x6, monkeypatch):
    monkeypatch.setattr(bf16x6, "recompute_tile", None)
    a, b = make_operands((72, 72), (72, 72))
    a[:36, 5] = value
    actual = tw.matmul(a, b)
    torch.testing.assert_close(actual, a @ b, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert torch.equal(actual[36:], tw.matmul(a.nan_to_num(0, 0), b)[36:])


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "split_k"), [("generic", None)])
@pytest.mark.parametrize(
    ("m", "k", "n", "tile"),
    [(64, 100000, 64, (64, 64)), (64, 100000, 64, (64, 32)), (8, 16384, 2048, (16, 128))],
)
def test_bf16x6_is_accurate_at_largest_k_per_tile(m, k, n, tile, force_bf16x6, monkeypatch):
    a, b = torch.rand(m, k, device=DEVICE) + 1, torch.rand(n, k, device=DEVICE).T + 1
    monkeypatch.setattr(
        generic_bf16x6.GenericBf16x6Config,
        "estimate_time",
        lambda config, *_: config.split_k_waves + 9 * (config[:2] != tile),
    )
    assert_accurate(tw.matmul, torch.matmul, [a, b], grad_indices=[])
