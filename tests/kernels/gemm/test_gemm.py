"""The GEMM's results for each rank, layout and precision, and its use of the GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.checks import assert_accurate, assert_identical, evaluate, list_kernel_names, make_grad_outputs, make_random
from tests.offline import make_offline_plans
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels import fused_mlp
from tileweld.kernels.common import tiles, tma
from tileweld.kernels.common.views import allocate_aligned
from tileweld.kernels.gemm import copies, cublas
from tileweld.planning.layouts import allocate_temporary


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((9,), (9,)),
        ((9,), (9, 5)),
        ((7, 9), (9,)),
        ((9,), (2, 3, 9, 5)),
        ((2, 3, 7, 9), (9,)),
        ((2, 3, 7, 9), (9, 5)),
        ((7, 9), (3, 9, 5)),
        ((2, 1, 4, 7, 9), (3, 1, 9, 5)),
        ((1, 7, 9), (1, 9, 5)),
    ],
)
def test_matmul_is_accurate_at_every_rank(a_shape, b_shape):
    assert_accurate(tw.matmul, torch.matmul, [make_random(*a_shape), make_random(*b_shape)])


@pytest.mark.parametrize("transposes", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("size", [40, pytest.param(1536, marks=pytest.mark.gpu)])
def test_matmul_does_not_copy_transposed_operands(transposes, size):
    tensors = [make_random(2, size, 3, size).transpose(1, 2) for _ in transposes]  # as attention's heads are laid out
    tensors = [tensor.mT if transpose else tensor for tensor, transpose in zip(tensors, transposes, strict=True)]
    assert_accurate(tw.matmul, torch.matmul, tensors)
    assert len(list_kernel_names(tw.matmul, *tensors)) == 1


def test_matmul_copies_wide_unaligned_operand_transposed(monkeypatch):
    monkeypatch.setattr(copies, "_MIN_COPY_FLOPS", 0)
    tensors = [make_random(130, 67), make_random(67, 2203)]
    assert_accurate(tw.matmul, torch.matmul, tensors)
    assert list_kernel_names(tw.matmul, *tensors).count("pointwise_kernel") >= 2


def test_matmul_second_derivative_with_dependent_operands():
    def compute_second_derivative(function, x):
        (grad,) = torch.autograd.grad(function(x, x * 2).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    x = make_random(6, 6, dtype=torch.float32).requires_grad_()
    torch.testing.assert_close(
        compute_second_derivative(tw.matmul, x), compute_second_derivative(torch.matmul, x), rtol=1e-3, atol=1e-2
    )


@pytest.mark.gpu
def test_matmul_uses_tf32_only_if_enabled(restore_fp32_precision):
    a, b = make_random(256, 512, dtype=torch.float32), make_random(512, 256, dtype=torch.float32)
    errors = []
    for precision in ("ieee", "tf32", "ieee"):
        torch.backends.cuda.matmul.fp32_precision = precision
        errors.append((tw.matmul(a, b) - a.double() @ b.double()).abs().max().item())
        assert_accurate(tw.matmul, torch.matmul, [a, b])
    assert errors[0] == errors[2] < errors[1] / 50


@pytest.mark.gpu
def test_large_matmul_runs_on_new_thread_and_in_cuda_graph():
    a, b = make_random(2048, 1024), make_random(1024, 2048)
    a_copy, expected = a.clone(), tw.matmul(a, b)
    tw.matmul(a, b)  # caches an allocation, so the launch is the new thread's first CUDA call
    with ThreadPoolExecutor(1) as pool:
        assert_identical([pool.submit(tw.matmul, a_copy, b).result()], [expected])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = tw.matmul(a_copy, b)
    graph.replay()
    assert_identical([captured], [expected])


@pytest.mark.gpu
def test_gemm_is_deterministic_while_another_process_uses_the_gpu():
    """A context switch during a kernel exposes bugs in its use of shared memory."""
    program = "import torch\nx = torch.ones(2**26, device='cuda')\nprint(flush=True)\nwhile True: x.neg_()"
    case = CASES_BY_NAME["linear"]
    tensors = case.make_inputs(torch.bfloat16, b=1, m=16384, k=768, n=768)
    grads = make_grad_outputs(case.reference, tensors)
    expected = evaluate(case.function, tensors, grads)
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            mismatch_count = torch.zeros((), device=DEVICE)
            for _ in range(1500):
                for actual, expected_value in zip(evaluate(case.function, tensors, grads), expected, strict=True):
                    mismatch_count += (actual != expected_value).any()
            assert mismatch_count.item() == 0
        finally:
            process.kill()


@pytest.mark.parametrize(("m", "is_b_column_major"), [(5, False), (5, True), (136, False)])
def test_float32_matmul_of_positive_values_is_accurate_at_large_k(m, is_b_column_major, monkeypatch):
    monkeypatch.setattr(cublas, "get_candidates", lambda *arguments: ())
    a, b = (torch.rand(shape, device=DEVICE) + 1 for shape in ((m, 8200), (8200, 136)))
    assert_accurate(tw.matmul, torch.matmul, [a, b.T.contiguous().T if is_b_column_major else b], grad_indices=[])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1262, 444])
def test_large_linear_stores_partly_aligned_rows(width, guarded_buffers):
    assert_accurate(
        tw.linear, F.linear, [make_random(3001, 520), make_random(width, 520), make_random(width)], grad_indices=[]
    )


def test_float32_matmul_gradients_are_accurate_over_large_broadcast(monkeypatch):
    monkeypatch.setattr(cublas.CublasConfig, "estimate_time", lambda *arguments: 0)
    case = CASES_BY_NAME["broadcast_matmul"]
    assert_accurate(case.function, case.reference, case.make_inputs(b=1, h=24, n=16))


def test_large_linears_stores_unaligned_output():
    tensors = [make_random(256, 520), make_random(1001, 520), make_random(128, 520), make_random(128)]
    assert_accurate(
        lambda x, q, k, bias: tw.linears(x, [q, k], [None, bias]),
        lambda x, q, k, bias: (F.linear(x, q), F.linear(x, k, bias)),
        tensors,
        grad_indices=[],
    )


@pytest.mark.parametrize(
    ("m", "k", "n", "copy_count"),
    [(8192, 4096, 4096, 0), (8192, 4104, 4096, 2), (8192, 4104, 1024, 1), (512, 4104, 512, 0), (16, 4104, 2**16, 1)],
)
def test_sector_misaligned_operands_are_copied_if_reused(m, k, n, copy_count):
    plan, *_ = make_offline_plans(CASES_BY_NAME["linear"], ARCHITECTURES["sm_90"], b=1, m=m, k=k, n=n)
    assert [step.task.stored_name for step in plan.steps].count("Pointwise") == copy_count


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linears", "gated_mlp"])
def test_operators_are_accurate_on_sector_aligned_copies(name):
    case = CASES_BY_NAME[name]
    assert_accurate(case.function, case.reference, case.make_inputs(torch.bfloat16, b=1, m=3000, k=1032, n=1416))


@pytest.mark.cpu
def test_tma_store_requires_aligned_or_padded_rows():
    assert tma.can_store(allocate_temporary((1, 8), torch.bfloat16))
    assert tma.can_store(allocate_temporary((1, 4), torch.float32))
    assert tma.can_store(allocate_aligned((1, 7), torch.bfloat16))
    assert tma.can_store(allocate_aligned((5, 301), torch.bfloat16))
    assert not tma.can_store(allocate_temporary((1, 7), torch.bfloat16))
    assert not tma.can_store(allocate_temporary((7,), torch.bfloat16).as_strided((1, 7), (8, 1)))
    assert not tma.can_store(allocate_temporary((9, 7), torch.bfloat16)[:1])  # the next row follows without padding


@pytest.mark.cpu
@pytest.mark.parametrize(("width", "has_sm90_candidate"), [(7, False), (8, True)])
def test_sm90_back_to_back_kernel_rejects_single_unaligned_row(width, has_sm90_candidate, monkeypatch):
    monkeypatch.setattr(
        fused_mlp.FusedMlpForward, "get_strategies", lambda task: {"single_kernel": task.plan_single_kernel}
    )
    device = ARCHITECTURES["sm_90"]
    plan, *_ = make_offline_plans(CASES_BY_NAME["mlp"], device, b=1, m=1, k=width, n=1)
    (step,) = plan.steps
    assert any(not step.task.is_portable(config) for config in step.task.get_candidates(device)) == has_sm90_candidate


@pytest.mark.cpu
@pytest.mark.parametrize(("width", "vector_size"), [(439, 1), (438, 2), (148, 4), (440, 8)])
def test_make_matrix_reports_only_usable_alignment(width, vector_size):
    padded = allocate_aligned((5, width), torch.bfloat16)
    assert tiles.make_matrix(padded).row_stride.divisor == vector_size
    shifted = allocate_temporary((5, width + 1), torch.bfloat16)[:, 1:]
    assert [matrix.row_stride.divisor for matrix in tiles.make_coaligned_matrices(shifted, padded)] == [1, 1]
