"""Dispatch of options, unused outputs and autocast dtypes, and under PyTorch's compilers and dispatch modes."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tileweld as tw
from tests.cases import CASES, DEVICE
from tests.checks import evaluate, make_grad_outputs, make_leaves
from tileweld import reference
from tileweld.dispatch import operator
from tileweld.dispatch.records import KernelCall, record_calls
from tileweld.ops import norm
from tileweld.ops.linears import linears_and_input

pytestmark = pytest.mark.cpu

_compile = functools.partial(torch.compile, backend="aot_eager")
_LABELS = torch.tensor([0, 1, 2, 1])


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("dim", tw.softmax),
        ("dim", tw.log_softmax),
        ("normalized_shape", lambda x, one: tw.layer_norm(x[:, :1], [one])),
        ("normalized_shape", lambda x, one: tw.rms_norm(x[:, :1], one)),
        ("ignore_index", lambda x, one: tw.cross_entropy(x, _LABELS, ignore_index=one)),
        ("ignore_index", lambda x, one: tw.linear_cross_entropy(x, x, _LABELS, ignore_index=one)),
    ],
)
def test_int_option_rejects_float_and_bool_after_a_cached_call(name, call):
    x = torch.randn(4, 8)
    torch.testing.assert_close(call(x, 1), call(x, np.int64(1)))
    for one in (1.0, True):
        with pytest.raises(TypeError, match=f"{name} must be an int"):
            call(x, one)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (
            lambda x: tw.linear(x, x, activation="x"),
            ValueError,
            "linear: activation must be None or one of gelu, gelu_tanh, quick_gelu, silu, relu, relu_squared, not 'x'",
        ),
        (lambda x: tw.linear(x, x.T), RuntimeError, "linear: weight has shape [8, 4] but its input has 8 features"),
        (lambda x: tw.linear(x[0, 0], x), RuntimeError, "linear: input has shape [], expected [..., in_features]"),
        (lambda x: tw.linear(x, [1.0]), TypeError, "linear: weight is a list, expected a Tensor"),
        (lambda x: tw.softmax(x, 2), IndexError, "softmax: dim is 2, expected an int from -2 to 1"),
        (lambda x: tw.log_softmax(x, -3), IndexError, "log_softmax: dim is -3, expected an int from -2 to 1"),
        (
            lambda x: tw.cross_entropy(x, x, reduction="x"),
            ValueError,
            "cross_entropy: reduction is 'x', expected 'mean', 'sum' or 'none'",
        ),
        (
            lambda x: tw.layer_norm(x, 5),
            RuntimeError,
            "layer_norm: normalized_shape is [5], expected a suffix of input's shape [4, 8]",
        ),
        (lambda x: tw.rms_norm(x, 8, x[0, :5]), RuntimeError, "rms_norm: weight has shape [5], expected [8]"),
    ],
)
def test_error_states_argument_value_and_constraint_once(call, error_type, message):
    with pytest.raises(error_type) as error:
        call(torch.randn(4, 8))
    assert str(error.value) == f"Tileweld's {message}"
    assert not any(message.partition(": ")[2] in note for note in getattr(error.value, "__notes__", []))


def test_error_has_pytorchs_message_as_a_note():
    with pytest.raises(IndexError) as error:
        tw.softmax(torch.randn(4, 8), 2)
    (note,) = error.value.__notes__
    assert "Dimension out of range" in note


def test_out_of_memory_error_in_the_fallback_keeps_its_message(monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(reference, "softmax", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError) as error:
        tw.softmax(torch.randn(4, 8), dtype=torch.float64)
    assert error.value.args == ("CUDA out of memory.",)


def test_fallback_reason_is_traceable_with_dynamic_shapes():
    x, weight = torch.randn(4, 8), torch.randn(8)
    torch.testing.assert_close(_compile(tw.linear, fullgraph=True, dynamic=True)(x, weight), F.linear(x, weight))


def test_linears_rejects_none_as_the_last_weight():
    x, weight = torch.randn(4, 8), torch.randn(8, 8)
    with pytest.raises(TypeError, match="weights must be tensors"):
        tw.linears(x, [weight, weight, None])


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_tensor_weight_offset_is_reread_and_differentiated(start):
    x, norm_weight, weight, offset = (
        torch.randn(4, 8),
        torch.randn(8),
        torch.randn(5, 8),
        torch.tensor(start, requires_grad=True),
    )
    for _ in range(3):
        actual = tw.linear(x, weight, norm=tw.Norm.rms(norm_weight, weight_offset=offset))
        expected = F.linear(F.rms_norm(x, [8], norm_weight + offset, 1e-6), weight)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), offset)) for out in (actual, expected)))
        offset.data += 1


def test_linear_cross_entropy_accepts_probabilities_and_no_ignore_index():
    x, weight, probabilities = torch.randn(2, 2, 8), torch.randn(5, 8), torch.rand(2, 2, 5).softmax(-1)
    logits, labels = F.linear(x, weight).mT, torch.tensor([[0, -100], [4, 1]])
    torch.testing.assert_close(
        tw.linear_cross_entropy(x, weight, labels, ignore_index=None), F.cross_entropy(logits, labels)
    )
    assert tw.nn.LinearCrossEntropyLoss(8, 5, ignore_index=None).loss.ignore_index == -100
    torch.testing.assert_close(
        tw.linear_cross_entropy(x, weight, probabilities, reduction="none"),
        F.cross_entropy(logits, probabilities.mT, reduction="none"),
    )


@pytest.mark.parametrize("wrap", [lambda function: function, _compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("function", "reference", "nonfinite_index"),
    [
        (lambda x, a, b: tw.add_norm(x, a, tw.Norm.layer(b[0]))[1], lambda x, a, b: x + a, 0),
        (lambda x, a, b: tw.linears(x, [a, b])[0], lambda x, a, b: F.linear(x, a), 2),
        (lambda x, a, b: linears_and_input(x, [a, b], [None] * 2, tw.Norm.rms(None))[2] * 1, lambda x, a, b: x * 1, 0),
    ],
    ids=["add_norm", "linears", "linears_and_input"],
)
def test_unused_output_adds_no_gradient_and_no_nan(function, reference, nonfinite_index, wrap):
    tensors = list(torch.randn(3, 8, 8))
    tensors[nonfinite_index][0, 0] = -torch.inf
    tensors, grad = make_leaves(tensors), torch.randn(8, 8)
    actual, expected = (
        torch.autograd.grad(callee(*tensors), tensors, grad, allow_unused=True)
        for callee in (wrap(function), reference)
    )
    assert expected[0].isfinite().all()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x, w: tw.linear(x, w, activation="relu_squared"), lambda x, w: F.linear(x, w).relu().float() ** 2),
        (lambda x, w: tw.gated_activation(x, w, "relu_squared"), lambda x, w: x.relu().float() ** 2 * w),
    ],
    ids=["linear", "gated_activation"],
)
def test_relu_squared_is_float32_if_autocast_upcasts_pow(function, reference, monkeypatch):
    """CUDA's autocast squares in float32. These squares would overflow float16."""
    monkeypatch.setattr(operator, "_SQUARES_IN_FLOAT32", True)
    tensors, grads = [(400 * torch.randn(8, 8)).half(), torch.randn(8, 8).half()], [torch.randn(8, 8) / 1024]
    actual, expected = (
        evaluate(torch.autocast("cpu", torch.float16)(callee), tensors, grads) for callee in (function, reference)
    )
    assert expected[0].half().isinf().any()
    for value, expected_value in zip(actual, expected, strict=True):
        torch.testing.assert_close(value, expected_value, rtol=0, atol=2e-3 * expected_value.abs().max().item())


def test_rms_norm_with_weight_offset_is_not_upcast_by_autocast(monkeypatch):
    monkeypatch.setitem(norm._UPCAST_BY_AUTOCAST, "rms", True)
    x, norm_weight = torch.randn(4, 8).bfloat16(), torch.randn(8)
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = [tw.add_norm(x, x, tw.Norm.rms(norm_weight, weight_offset=offset))[0].dtype for offset in (0.0, 1.0)]
    assert dtypes == [torch.float32, torch.bfloat16]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_fused_norms_accept_nested_tensors():
    components, block = [torch.randn(3, 8), torch.randn(5, 8)], tw.nn.MLP(8, norm="layer")
    layer = tw.Norm.layer(block.norm.weight, block.norm.bias)
    for function in (
        block,
        lambda x: tw.linear(x, block.linear1.weight, norm=layer),
        lambda x: tw.add_norm(x, x, layer)[0],
    ):
        torch.testing.assert_close(
            function(torch.nested.nested_tensor(components)).unbind(), tuple(map(function, components))
        )


@pytest.mark.parametrize("compiled_autograd", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_step_differentiates_an_eager_call(checkpointed, compiled_autograd):
    x, weight = make_leaves([torch.randn(4, 16), torch.randn(16, 16)])
    eager = torch.compiler.disable(lambda x: tw.linear(x, weight))

    def run_step():
        (checkpoint(eager, x, use_reentrant=False) if checkpointed else eager(x)).square().sum().backward()

    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd), record_calls() as calls:
        _compile(run_step)()
    assert "linear backward" in [call.name for call in calls if isinstance(call, KernelCall)]
    torch.testing.assert_close(
        (x.grad, weight.grad), torch.autograd.grad(F.linear(x, weight).square().sum(), (x, weight))
    )


def test_data_dependent_row_count_compiles_into_one_graph():
    def compute_loss(x, weight, labels):
        mask = labels != 1
        hidden = tw.layer_norm(x[mask], 8)
        unfused_loss = tw.cross_entropy(tw.linear(hidden, weight), labels[mask])
        return unfused_loss + tw.linear_cross_entropy(hidden, weight, labels[mask])

    tensors, grads = [torch.randn(4, 8), torch.randn(5, 8), _LABELS], [torch.ones(())]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(
            evaluate(_compile(compute_loss, fullgraph=True), tensors, grads), evaluate(compute_loss, tensors, grads)
        )


@pytest.mark.parametrize("case", [case for case in CASES if "nk" in case.shapes], ids=lambda case: case.name)
def test_flop_counter_matches_pytorch(case):
    tensors, counts = case.make_inputs(), []
    grads = make_grad_outputs(case.reference, tensors)
    for function in (case.function, case.reference):
        with FlopCounterMode(display=False) as counter:
            evaluate(function, tensors, grads)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, weight, residual: tw.linear(x, weight, residual=residual), [(5, 8), (6, 8), (6,)]),
        (tw.gated_activation, [(5, 8), (8,)]),
        (lambda q, cos: tw.rope(q, q, cos, cos)[0], [(3, 5, 8), (1, 5, 8)]),
    ],
    ids=["linear", "gated_activation", "rope"],
)
def test_fallback_for_a_shape_compiles_with_dynamic_shapes(function, shapes):
    tensors = [torch.randn(shape, device=DEVICE) for shape in shapes]
    compiled = torch.compile(lambda *tensors: function(*tensors), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), function(*tensors))
