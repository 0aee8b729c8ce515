"""An epilogue op with arguments of every kind, and plans that run it in a given configuration."""

import torch
import triton
import triton.language as tl

from tileweld.autotune import search
from tileweld.kernels.epilogue import Epilogue, EpilogueOp, Kind
from tileweld.kernels.gemm import GemmTask, plan_gemm
from tileweld.kernels.gemm.sm90.config import Sm90GemmConfig
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Choice, Plan


@triton.jit
def apply_every_kind(acc, residual, bias, row_scale, scale, gate, column_scale, offset, activation):
    """The tiles to reduce are nonzero out of bounds, so a missing mask changes the sums."""
    x = acc * scale * row_scale + bias
    if column_scale is not None:
        x *= column_scale
    out = activation.function(x, activation.precise)[0] + residual
    if gate is not None:
        out *= gate
    if offset is not None:
        out += offset
    return out, x + 1.0, out + 2.0, x, tl.abs(x), out + 3.0, x + 4.0


# The kinds are interleaved, so the order of the arguments differs from the order in which kernels load and store them.
EVERY_KIND = EpilogueOp(
    "every_kind",
    apply_every_kind,
    {
        "residual": Kind.TILE,
        "x_column_sums": Kind.COLUMN_SUM,
        "bias": Kind.ROW_VECTOR,
        "row_scale": Kind.COLUMN_VECTOR,
        "out_row_sums": Kind.ROW_SUM,
        "scale": Kind.SCALAR,
        "preactivation": Kind.OUTPUT_TILE,
        "magnitude": Kind.OUTPUT_TILE,
        "gate": Kind.TILE,
        "column_scale": Kind.ROW_VECTOR,
        "offset": Kind.TILE,
        "out_column_sums": Kind.COLUMN_SUM,
        "x_row_sums": Kind.ROW_SUM,
    },
    required=("residual", "bias", "row_scale", "scale"),
)
ALL_ARGUMENTS = tuple(EVERY_KIND.arguments)
ONE_OF_EACH_KIND = (*EVERY_KIND.required, "preactivation", "out_row_sums", "out_column_sums")
WITHOUT_COLUMN_SUMS = ONE_OF_EACH_KIND[:-1]  # which a batched GEMM does not support

# (configuration, the output's shape, k, bound arguments). Sizes end within a tile, and all but the split-K problem have
# several tiles for each SM.
SM90_CASES = {
    "pingpong": (Sm90GemmConfig(64, 128, True, 0), (2504, 2312), 136, ONE_OF_EACH_KIND),
    "cooperative": (Sm90GemmConfig(128, 128, False, 0), (2504, 2312), 136, ALL_ARGUMENTS),
    "swap_ab_pingpong": (Sm90GemmConfig(128, 128, True, 0), (2504, 2312), 136, ONE_OF_EACH_KIND),
    "swap_ab_cooperative": (Sm90GemmConfig(64, 192, False, 0), (2504, 2312), 136, ONE_OF_EACH_KIND),
    "batched": (Sm90GemmConfig(128, 64, False, 0), (3, 1000, 1096), 136, WITHOUT_COLUMN_SUMS),
    "split_k": (Sm90GemmConfig(128, 128, False, 1), (264, 392), 4104, ONE_OF_EACH_KIND),
}


def compute_expected(acc, residual, bias, row_scale, scale, gate=1, column_scale=1, offset=0):
    """Return every output by name."""
    x = (acc * scale * row_scale[..., None] + bias) * column_scale
    out = (x.relu() + residual) * gate + offset
    return {
        "out": out,
        "preactivation": x,
        "magnitude": x.abs(),
        "out_row_sums": (out + 2).sum(-1),
        "x_row_sums": (x + 4).sum(-1),
        "x_column_sums": (x + 1).reshape(-1, x.shape[-1]).sum(0),
        "out_column_sums": (out + 3).reshape(-1, x.shape[-1]).sum(0),
    }


def make_epilogue(shape, dtype, names):
    """Return the op with a contiguous meta tensor for each of `names`, for an output of `shape`."""
    layouts = {
        Kind.SCALAR: ((), torch.float32),
        Kind.ROW_VECTOR: (shape[-1:], dtype),
        Kind.COLUMN_VECTOR: (shape[:-1], dtype),
        Kind.TILE: (shape, dtype),
        Kind.OUTPUT_TILE: (shape, dtype),
        Kind.ROW_SUM: (shape[:-1], torch.float32),
        Kind.COLUMN_SUM: (shape[-1:], torch.float32),
    }
    views = {name: allocate_temporary(*layouts[EVERY_KIND.arguments[name]]) for name in names}
    return Epilogue(EVERY_KIND, "relu", **views)


def make_plans(device, build, task_class, select_configs):
    """Return a plan of `build(plan)` for each of `select_configs(ranked configurations of its task_class)`."""

    def make_plan(config):
        def choose(task, device):
            choice = search.select_by_cost_model(task, device)
            return Choice(task, config, choice.source) if config is not None and type(task) is task_class else choice

        plan = Plan(device, choose)
        build(plan)
        return plan

    (task,) = [choice.task for choice in make_plan(None).choices if type(choice.task) is task_class]
    configs = select_configs(task.rank_configs(device))
    assert configs
    return {config: make_plan(config) for config in configs}


def make_gemm_plans(device, shape, k, dtype, names, select_configs):
    """Return (a plan for each selected configuration, [a, b], out, the epilogue)."""
    *batch_shape, m, n = shape
    a, b = allocate_temporary((*batch_shape, m, k), dtype), allocate_temporary((*batch_shape, k, n), dtype)
    out, epilogue = allocate_temporary(shape, dtype), make_epilogue(shape, dtype, names)
    plans = make_plans(device, lambda plan: plan_gemm(plan, a, b, out, dtype, epilogue), GemmTask, select_configs)
    return plans, [a, b], out, epilogue


def make_sm90_plans(device, case_name):
    config, shape, k, names = SM90_CASES[case_name]

    def select_configs(configs):
        return [other for other in configs if type(other) is Sm90GemmConfig and other == config]

    return make_gemm_plans(device, shape, k, torch.bfloat16, names, select_configs)
