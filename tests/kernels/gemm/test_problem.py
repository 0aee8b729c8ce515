"""GEMM problems on the host: valid combinations of options, tuning keys, and sizes that follow from the dtype."""

from dataclasses import replace

import pytest
import torch

from tileweld.autotune import search
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels.epilogue import make_linear_epilogue
from tileweld.kernels.gemm import GemmTask, NSegment, Operand, plan_gemm
from tileweld.kernels.gemm.generic import config as generic
from tileweld.kernels.gemm.problem import KSegment, validate_problem
from tileweld.kernels.gemm.sm90 import config as sm90
from tileweld.kernels.limits import supports_back_to_back
from tileweld.kernels.norm import RowNorm
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Choice, Plan
from tileweld.planning.task import serialize_config

pytestmark = pytest.mark.cpu

_H100 = ARCHITECTURES["sm_90"]


def make_tensor(*shape, dtype=torch.bfloat16):
    return allocate_temporary(shape, dtype)


def make_task(dtype, m=4096, k=4096, n=4096):
    a, b = Operand(make_tensor(m, k, dtype=dtype), dtype), Operand(make_tensor(n, k, dtype=dtype).T, dtype)
    return GemmTask(a, b, make_tensor(m, n), make_linear_epilogue())


def plan_with_options(*names):
    batch_shape = (2,) if "batch dimensions" in names else ()
    a, b, out = (make_tensor(*batch_shape, 32, 32) for _ in range(3))
    options = {
        "epilogue arguments other than bias": {"epilogue": make_linear_epilogue(residual=make_tensor(*out.shape))},
        "norm": {"norm": RowNorm(None, None, 1e-5, None, None, True)},
        "column sums": {"column_sums": make_tensor(32)},
        "extra_n_segments": {"extra_n_segments": (NSegment(make_tensor(32, 32), None, make_tensor(32, 32)),)},
        "a_row_sums": {"a_row_sums": make_tensor(32)},
        "b_up": {"b_up": make_tensor(32, 32)},
        "extra_k_segments": {"extra_k_segments": [(make_tensor(32, 32), make_tensor(32, 32))]},
    }
    keywords = {keyword: value for name in names for keyword, value in options.get(name, {}).items()}
    plan = Plan(_H100, search.select_by_cost_model)
    plan_gemm(plan, a, b, out, torch.bfloat16, **keywords)
    return plan


@pytest.mark.parametrize(
    ("option", "other"),
    [
        *(("batch dimensions", name) for name in ("norm", "column sums", "extra_n_segments", "a_row_sums", "b_up")),
        *(("extra_n_segments", name) for name in ("epilogue arguments other than bias", "column sums", "b_up")),
        *(("extra_k_segments", name) for name in ("norm", "column sums", "extra_n_segments", "a_row_sums", "b_up")),
    ],
)
def test_plan_gemm_rejects_incompatible_options(option, other):
    with pytest.raises(ValueError, match=f"cannot combine {option} with {other}$"):
        plan_with_options(option, other)


@pytest.mark.parametrize(
    "options",
    [
        ("batch dimensions", "epilogue arguments other than bias"),
        ("extra_k_segments", "epilogue arguments other than bias"),
        ("extra_n_segments", "norm"),
    ],
)
def test_plan_gemm_accepts_compatible_options(options):
    assert plan_with_options(*options).launches


def plan_separate_n_segments(**options):
    """Return the GEMM tasks of two N segments, whose odd width rules out TMA stores."""
    plan, segment = (
        Plan(_H100, search.select_by_cost_model),
        NSegment(make_tensor(4096, 4097), None, make_tensor(4096, 4097)),
    )
    a, b, out = make_tensor(4096, 4096), make_tensor(4096, 4097), make_tensor(4096, 4097)
    plan_gemm(plan, a, b, out, torch.bfloat16, extra_n_segments=(segment,), **options)
    return get_gemm_tasks(plan)


def get_gemm_tasks(plan):
    return [choice.task for choice in plan.choices if isinstance(choice.task, GemmTask)]


def test_separate_n_segments_reject_incompatible_options():
    with pytest.raises(ValueError, match="cannot combine extra_k_segments with extra_n_segments"):
        plan_separate_n_segments(extra_k_segments=[(make_tensor(4096, 64), make_tensor(64, 4097))])


def test_separate_n_segments_keep_their_options():
    sums = make_tensor(4096)
    first, second = plan_separate_n_segments(a_row_sums=sums, merges_batches=True)
    assert first.a_row_sums is sums
    assert second.a_row_sums is None
    assert (first.merges_batches, second.merges_batches) == (True, True)


def test_plan_gemm_rejects_scale_with_epilogue():
    plan, matrices = Plan(_H100, search.select_by_cost_model), [make_tensor(32, 32) for _ in range(3)]
    with pytest.raises(ValueError, match="cannot combine scale with epilogue"):
        plan_gemm(plan, *matrices, torch.bfloat16, make_linear_epilogue(), scale=make_tensor(1))


@pytest.mark.parametrize("option", [None, "norm", "extra_n_segments"])
def test_column_major_output_is_transposed_only_without_norm_and_n_segments(option):
    options = {
        "norm": RowNorm(None, None, 1e-5),
        "extra_n_segments": (NSegment(make_tensor(64, 48), None, make_tensor(48, 32).T),),
    }
    plan, keywords = Plan(_H100, search.select_by_cost_model), {option: options[option]} if option else {}
    plan_gemm(plan, make_tensor(32, 64), make_tensor(64, 48), make_tensor(48, 32).T, torch.bfloat16, **keywords)
    (task,) = get_gemm_tasks(plan)
    assert task.out.shape == ((32, 48) if option else (48, 32))


def test_validate_problem_rejects_operands_of_different_itemsize():
    task, fp8_task = make_task(torch.bfloat16), make_task(torch.float8_e4m3fn)
    for problem in (replace(task, a=fp8_task.a), replace(task, extra_k_segments=(KSegment(task.a, fp8_task.b),))):
        with pytest.raises(ValueError, match=r"same itemsize, not torch\.float8_e4m3fn and torch\.bfloat16"):
            validate_problem(problem)
    validate_problem(replace(fp8_task, a=make_task(torch.float8_e5m2).a))


def test_back_to_back_gemm_supports_only_16_bit_dtypes():
    dtypes = torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64
    assert [dtype for dtype in dtypes if supports_back_to_back(dtype, 128)] == [torch.float16, torch.bfloat16]


def test_tuning_key_names_operand_dtype_only_if_it_differs_from_data():
    a, b = (
        Operand(make_tensor(8, 64, dtype=torch.float32), torch.bfloat16),
        Operand(make_tensor(64, 64), torch.bfloat16),
    )
    key = GemmTask(a, b, make_tensor(8, 64), make_linear_epilogue()).get_tuning_key()
    assert " a.data=float32:row a.dtype=torch.bfloat16 b=bfloat16:row " in key


def test_stored_configs_are_distinct_and_name_their_kernel():
    tasks = make_task(torch.bfloat16), make_task(torch.float32), make_task(torch.float32, m=8)
    stored = [[serialize_config(config) for config in task.get_candidates(_H100)] for task in tasks]
    assert all(len(set(map(str, configs))) == len(configs) for configs in stored)
    names = {config["kernel"] for configs in stored for config in configs}
    assert names == {"sm90", "sm90_bf16x6", "generic", "generic_bf16x6", "gemv"}


@pytest.mark.parametrize(("dtype", "block_k", "mma_k"), [(torch.bfloat16, 64, 16), (torch.float8_e4m3fn, 128, 32)])
def test_sm90_launch_derives_k_tile_from_element_size(dtype, block_k, mma_k):
    task, config = make_task(dtype), sm90.Sm90GemmConfig(128, 256, pingpong=False, split_k_waves=0)
    assert config in task.get_candidates(_H100)
    plan = Plan(_H100, search.select_by_cost_model)
    plan.add_choice(Choice(task, config, "table"))
    (launch,) = plan.launches
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
    (a,), (b,), constants = arguments["a_descriptors"], arguments["b_descriptors"], arguments["constants"]
    assert (a.block, b.block) == ((1, 1, 64, block_k), (1, 1, 256, block_k))
    assert a.layout.element_bitwidth == 8 * dtype.itemsize
    assert (constants.block_k, constants.mma_k, constants.num_stages) == (block_k, mma_k, 4)
    assert arguments["scheduler"].params.k_tiles == 4096 // block_k


def test_sm90_kernel_needs_k_major_one_byte_operands():
    task = make_task(torch.float8_e4m3fn)
    assert not sm90.can_implement(task.map_operands(map_b=lambda b: b.map_data(torch.t)), _H100)


@pytest.mark.parametrize(("m", "k"), [(4096, 4096), (8, 4096), (64, 8)])
def test_generic_candidates_have_same_k_tile_bytes_for_each_element_size(m, k):
    def list_k_tile_bytes(dtype):
        return [config.block_k * dtype.itemsize for config in generic.get_candidates(make_task(dtype, m, k), _H100)]

    assert list_k_tile_bytes(torch.float8_e4m3fn) == list_k_tile_bytes(torch.bfloat16)
