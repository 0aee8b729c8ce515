"""Declaring an epilogue op, and binding tensors to its arguments."""

import re

import pytest
import torch

from tests.kernels.epilogue.every_kind import EVERY_KIND, ONE_OF_EACH_KIND, make_epilogue
from tileweld import reference
from tileweld.autotune import search
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels.common.activations import get_activation
from tileweld.kernels.epilogue import (
    SECOND_ACCUMULATOR,
    Epilogue,
    EpilogueOp,
    Kind,
    make_gated_epilogue,
    make_linear_epilogue,
    ops,
)
from tileweld.kernels.gemm import plan_gemm
from tileweld.kernels.pointwise import plan_pointwise
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan

pytestmark = pytest.mark.cpu

_SHAPE = (24, 40)


def make_view(*shape):
    return allocate_temporary(shape, torch.bfloat16)


def make_plan():
    return Plan(ARCHITECTURES["sm_90"], search.select_by_cost_model)


def plan_in_pointwise(plan, epilogue):
    plan_pointwise(plan, make_view(*_SHAPE), make_view(*_SHAPE), epilogue)


def plan_in_gemm(plan, epilogue, **options):
    plan_gemm(plan, make_view(24, 16), make_view(16, 40), make_view(*_SHAPE), torch.bfloat16, epilogue, **options)


def test_op_rejects_a_function_with_other_parameters():
    with pytest.raises(TypeError, match=r"takes \['scale', 'activation'\], expected \['factor', 'activation'\]"):
        EpilogueOp("custom", ops.apply_scale, {"factor": Kind.SCALAR})


def test_op_rejects_reserved_and_undeclared_names():
    with pytest.raises(ValueError, match="reserved argument name 'out'"):
        EpilogueOp("custom", ops.apply_sum, {"out": Kind.OUTPUT_TILE})
    with pytest.raises(ValueError, match="undeclared argument 'scale'"):
        EpilogueOp("custom", ops.apply_sum, required=("scale",))


def test_epilogue_rejects_an_unknown_name():
    with pytest.raises(TypeError, match="'linear' has no argument 'aux'; its arguments are: bias, residual"):
        make_linear_epilogue().bind(aux=make_view(*_SHAPE))


def test_epilogue_rejects_a_missing_argument():
    with pytest.raises(TypeError, match="'gated_backward' requires the argument 'up'"):
        Epilogue(ops.GATED_BACKWARD, "silu", gate=make_view(*_SHAPE), up=None)


@pytest.mark.parametrize("binding", [2.0, SECOND_ACCUMULATOR])
def test_epilogue_rejects_a_scalar_that_is_no_tensor(binding):
    with pytest.raises(TypeError, match=f"'scale' must be a tensor, not {binding!r}"):
        Epilogue(ops.SCALE, scale=binding)


@pytest.mark.parametrize("plan_epilogue", [plan_in_pointwise, plan_in_gemm])
@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("scale", (2,), "one element"),
        ("bias", (24,), (40,)),
        ("row_scale", (40,), (24,)),
        ("residual", (40,), _SHAPE),
        ("preactivation", (40, 24), _SHAPE),
        ("out_row_sums", (24, 1), (24,)),
        ("out_column_sums", (41,), (40,)),
    ],
)
def test_planning_rejects_a_wrong_shape(plan_epilogue, name, shape, expected):
    epilogue = make_epilogue(_SHAPE, torch.bfloat16, ONE_OF_EACH_KIND).bind(**{name: make_view(*shape)})
    kind = EVERY_KIND.arguments[name].value
    message = f"{kind} '{name}' of epilogue 'every_kind' has shape {shape}, expected {expected}"
    with pytest.raises(ValueError, match=re.escape(message)):
        plan_epilogue(make_plan(), epilogue)


def test_row_sums_must_be_flattenable():
    epilogue = make_epilogue((3, *_SHAPE), torch.bfloat16, ONE_OF_EACH_KIND).bind(out_row_sums=make_view(24, 3).T)
    with pytest.raises(ValueError, match=r"row sum 'out_row_sums' .* cannot be flattened"):
        epilogue.check_shapes((3, *_SHAPE))


def test_second_accumulator_needs_a_gemm_with_b_up():
    with pytest.raises(TypeError, match="'up' needs a tensor"):
        plan_in_pointwise(make_plan(), make_gated_epilogue("silu"))
    with pytest.raises(ValueError, match="b_up"):
        plan_in_gemm(make_plan(), make_gated_epilogue("silu"))
    with pytest.raises(ValueError, match="b_up"):
        plan_in_gemm(make_plan(), make_linear_epilogue(), b_up=make_view(16, 40))


@pytest.mark.parametrize("plan_epilogue", [plan_in_pointwise, plan_in_gemm])
def test_task_names_arguments_in_its_key_and_outputs(plan_epilogue):
    plan = make_plan()
    plan_epilogue(plan, make_epilogue(_SHAPE, torch.bfloat16, ONE_OF_EACH_KIND))
    task = plan.choices[0].task
    assert "epilogue.op=every_kind epilogue.activation=relu epilogue.residual=bfloat16:row" in task.get_tuning_key()
    outputs = [name for name, view in task.get_views().items() if any(view is out for out in task.get_outputs())]
    assert outputs == ["out", "epilogue.out_row_sums", "epilogue.preactivation", "epilogue.out_column_sums"]


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activation_masks_gradient_where_pytorch_does(name):
    input = torch.tensor(-1.0, requires_grad=True)
    (grad,) = torch.autograd.grad(reference.ACTIVATIONS[name](input), input, torch.tensor(torch.nan))
    assert get_activation(name).masks_gradient == (grad == 0)
