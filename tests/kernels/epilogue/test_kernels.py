"""Every kernel loads and stores every kind of epilogue argument.

The inputs are small integers, so each result is exact in float32 and is compared without a tolerance.
"""

import os
import subprocess
import sys

import pytest
import torch

from tests.cases import DEVICE
from tests.kernels.epilogue.every_kind import (
    ALL_ARGUMENTS,
    ONE_OF_EACH_KIND,
    SM90_CASES,
    WITHOUT_COLUMN_SUMS,
    compute_expected,
    make_epilogue,
    make_gemm_plans,
    make_plans,
    make_sm90_plans,
)
from tileweld.hardware.properties import ARCHITECTURES, get_device_properties
from tileweld.kernels.epilogue.arguments import INPUT_KINDS, OUTPUT_KINDS
from tileweld.kernels.gemm import GemmTask, Operand
from tileweld.kernels.gemm.cublas import CublasConfig
from tileweld.kernels.gemm.generic.config import GenericGemmConfig
from tileweld.kernels.gemm.sm90.config import Sm90GemmConfig
from tileweld.kernels.pointwise import PointwiseTask, plan_pointwise
from tileweld.planning.layouts import allocate_temporary
from tileweld.runtime import launcher

pytestmark = pytest.mark.usefixtures("guarded_buffers")


def make_integers(view):
    """Return a tensor with the layout of `view`, and values from -2, -1, 1 and 2."""
    values = torch.tensor([-2, -1, 1, 2])[torch.randint(4, view.shape)]
    return torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device=DEVICE).copy_(values)


def check_plans(plans, operands, compute_acc, out, epilogue):
    """Run each plan on one set of inputs, and compare every output with float64."""
    inputs, outputs = epilogue.get_tensors(*INPUT_KINDS), {"out": out, **epilogue.get_tensors(*OUTPUT_KINDS)}
    operand_values, input_values = list(map(make_integers, operands)), list(map(make_integers, inputs.values()))
    acc = compute_acc(*(value.double() for value in operand_values))
    expected = compute_expected(acc, **{name: value.double() for name, value in zip(inputs, input_values, strict=True)})
    for config, plan in plans.items():
        run = launcher.generate_launcher(
            plan.launches, plan.device, [*operands, *inputs.values()], list(outputs.values())
        )
        for name, actual in zip(outputs, run(*operand_values, *input_values), strict=True):
            assert torch.equal(actual, expected[name].to(actual.dtype)), f"{name} is wrong with {config}"


def get_device():
    return get_device_properties(torch.empty(0, device=DEVICE).device)


@pytest.mark.parametrize(
    ("shape", "order", "names"),
    [
        ((37,), (0,), ONE_OF_EACH_KIND),
        ((21, 300), (0, 1), ALL_ARGUMENTS),
        ((3, 5, 70), (1, 0, 2), ONE_OF_EACH_KIND),
        ((3, 5, 70), (1, 0, 2), ONE_OF_EACH_KIND[:4]),
        ((40, 70), (1, 0), ONE_OF_EACH_KIND),
    ],
    ids=["vector", "all_arguments", "batched", "batched_inputs_only", "transposed"],
)
def test_pointwise_applies_every_kind(shape, order, names):
    input = allocate_temporary(tuple(shape[dim] for dim in order), torch.bfloat16).permute(order)
    out, epilogue = allocate_temporary(shape, torch.bfloat16), make_epilogue(shape, torch.bfloat16, names)
    plans = make_plans(
        get_device(),
        lambda plan: plan_pointwise(plan, input, out, epilogue),
        PointwiseTask,
        lambda configs: [min(configs, key=lambda config: config.block_n), max(configs)],
    )
    check_plans(plans, [input], lambda input: input, out, epilogue)


@pytest.mark.parametrize(
    ("shape", "k", "names", "is_split"),
    [
        ((70, 75), 24, ALL_ARGUMENTS, False),
        ((2, 20, 75), 24, WITHOUT_COLUMN_SUMS, False),
        ((20, 27), 1032, ONE_OF_EACH_KIND, True),
    ],
    ids=["all_arguments", "batched", "split_k"],
)
def test_generic_gemm_applies_every_kind(shape, k, names, is_split):
    def select_configs(configs):
        generic = [config for config in configs if type(config) is GenericGemmConfig]
        return [min(config for config in generic if (config.split_k_waves > 0) == is_split and config.block_n >= 32)]

    plans, operands, out, epilogue = make_gemm_plans(get_device(), shape, k, torch.bfloat16, names, select_configs)
    assert all(
        any(type(choice.task) is PointwiseTask for choice in plan.choices) == is_split for plan in plans.values()
    )
    check_plans(plans, operands, torch.matmul, out, epilogue)


def test_cublas_gemm_applies_every_kind():
    def select_configs(configs):
        return [config for config in configs if type(config) is CublasConfig]

    plans, operands, out, epilogue = make_gemm_plans(
        get_device(), (20, 27), 24, torch.float32, ONE_OF_EACH_KIND, select_configs
    )
    check_plans(plans, operands, torch.matmul, out, epilogue)


@pytest.mark.gpu
@pytest.mark.parametrize("case_name", SM90_CASES)
def test_sm90_gemm_applies_every_kind(case_name):
    if not get_device().is_hopper:
        pytest.skip("needs a Hopper GPU")
    plans, operands, out, epilogue = make_sm90_plans(get_device(), case_name)
    check_plans(plans, operands, torch.matmul, out, epilogue)


@pytest.mark.cpu
def test_sm90_candidates_exclude_unsupported_epilogues():
    def get_candidates(**replacements):
        a, b, out = (allocate_temporary((2048, 2048), torch.bfloat16) for _ in range(3))
        epilogue = make_epilogue(out.shape, out.dtype, ALL_ARGUMENTS).bind(**replacements)
        task = GemmTask(Operand(a, a.dtype), Operand(b, b.dtype), out, epilogue)
        return [config for config in task.get_candidates(ARCHITECTURES["sm_90"]) if type(config) is Sm90GemmConfig]

    assert Sm90GemmConfig(128, 128, False, 0) in get_candidates()
    assert Sm90GemmConfig(192, 128, False, 0) not in get_candidates()  # its consumers have different row counts
    assert not get_candidates(gate=allocate_temporary((2048, 2048), torch.float16))
    assert not get_candidates(magnitude=allocate_temporary((2048, 2048), torch.float32))


@pytest.mark.cpu
@pytest.mark.compile_matrix
def test_every_kind_compiles_for_sm90(pytestconfig):
    """Interpreted and compiled kernels cannot share a process."""
    command = [sys.executable, "-m", "tests.kernels.epilogue.compile_sm90"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-6000:]
