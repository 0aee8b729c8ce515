"""torch.export, ONNX, selective checkpointing and torch.compile's cache."""

import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tileweld as tw
from tests.cases import CASES_BY_NAME
from tests.checks import assert_identical, evaluate, list_operator_calls, make_grad_outputs, make_leaves
from tests.patching.compare import build_model_pair
from tests.patching.models import make_inputs
from tileweld.dispatch import custom_ops

pytestmark = pytest.mark.cpu


def list_exported_operators(program):
    return [node.target.__name__.partition(".")[0] for node in program.graph.nodes if "tileweld" in str(node.target)]


@pytest.mark.parametrize("family", ["sequential", "llama", "bert", "convnext"])
def test_export_keeps_all_fusion_with_a_dynamic_batch(family):
    patched, original = (model.eval() for model in build_model_pair(family))
    arguments = {name: value for name, value in make_inputs(family).items() if name not in ("labels", "attention_mask")}
    options = {"use_cache": False} if family == "llama" else {}
    dynamic_shapes = {name: {0: torch.export.Dim("batch", max=64)} for name in arguments} | dict.fromkeys(options)
    program = torch.export.export(patched, (), arguments | options, dynamic_shapes=dynamic_shapes)
    with torch.no_grad():
        assert list_exported_operators(program) == list_operator_calls(lambda: patched(**arguments, **options))
        arguments = {name: torch.cat([value, value[:1]]) for name, value in arguments.items()} | options
        torch.testing.assert_close(program.module()(**arguments)[0], original(**arguments)[0], rtol=1e-4, atol=1e-4)


def test_exported_leaf_can_be_saved_and_loaded():
    norm, x, file = torch.nn.LayerNorm(8), torch.randn(2, 8), io.BytesIO()
    tw.patch(norm)
    torch.export.save(torch.export.export(norm, (x,)), file)
    program = torch.export.load(file)
    assert list_exported_operators(program) == ["norm"]
    torch.testing.assert_close(program.module()(x), norm(x))


def test_onnx_export_has_only_standard_operators():
    from onnx.reference import ReferenceEvaluator

    patched, (x,) = build_model_pair("sequential")[0], make_inputs("sequential").values()
    model = torch.nn.Sequential(patched, tw.nn.GatedMLP(64, 16, norm="rms"), tw.nn.LayerNorm(64), tw.nn.Softmax(-1))
    program = torch.onnx.export(model.eval(), (x,), verbose=False)
    assert {node.domain for node in program.model.graph} == {""}
    (actual,) = ReferenceEvaluator(program.model_proto).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x))


@pytest.mark.parametrize("name", ["matmul", "linear", "linears", "mlp", "gated_mlp", "linear_cross_entropy"])
def test_selective_checkpoint_with_gemm_ops_recomputes_no_gemm(name):
    case = CASES_BY_NAME[name]
    tensors = case.make_inputs(m=3)
    grads = make_grad_outputs(case.reference, tensors)

    def run_checkpointed(*tensors):
        return checkpoint(
            case.function,
            *tensors,
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(tw.GEMM_OPS),
        )

    assert list_operator_calls(evaluate, run_checkpointed, tensors, grads) == [name, f"{name} backward"]
    assert_identical(evaluate(run_checkpointed, tensors, grads), evaluate(case.function, tensors, grads))


def test_compile_cache_misses_after_a_source_change(monkeypatch, tmp_path):
    from torch._dynamo.utils import counters

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hit_counts = []
    for source_hash in ("old", "old", "new"):
        monkeypatch.setattr(custom_ops, "SOURCE_HASH", source_hash)
        torch.compiler.reset()
        counters.clear()
        (x,) = make_leaves([torch.randn(2, 8)])
        torch.compile(tw.gelu, fullgraph=True)(x).backward(x.detach())
        hit_counts.append(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"])
    assert [count > 0 for count in hit_counts] == [False, True, False]
