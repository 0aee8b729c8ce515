"""Hooks and other modifications, made before or after `patch`, still run, and the rest of the model is still fused."""

import functools
import importlib
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tileweld as tw
from tests.patching.compare import assert_close, assert_matches, build_model_pair, run_step
from tests.patching.models import build_model, make_inputs

pytestmark = pytest.mark.cpu


def _perturb(value):
    """Add a position-dependent offset. Unlike a scale, a later norm does not cancel it, and it detects permutations."""
    if isinstance(value, tuple):
        return _perturb(value[0]), *value[1:]
    return value + 0.3 * torch.arange(value.numel()).view(value.shape).sin() if torch.is_tensor(value) else value


class _DoublingParametrization(nn.Module):
    def forward(self, parameter):
        return parameter * 2


class _HalvedTensor(torch.Tensor):
    """Simulates a quantized weight, whose stored data differs from its logical value."""

    @classmethod
    def __torch_function__(cls, function, tensor_types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            out = function(*args, **kwargs or {})
        return out / 2 if function in (nn.functional.linear, torch.addmm) else out


def _add_forward_hook(module):
    module.register_forward_hook(lambda module, args, output: _perturb(output))


def _add_pre_hook(module):
    module.register_forward_pre_hook(lambda module, args: _perturb(args))


def _add_backward_hook(module):
    module.register_full_backward_hook(lambda module, grads, _: _perturb(grads))


def _override_instance_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: _perturb(forward(*args, **kwargs))


def _parametrize_weight(module):
    parametrize.register_parametrization(module, "weight", _DoublingParametrization())


def _parametrize_bias(module):
    parametrize.register_parametrization(module, "bias", _DoublingParametrization())


def _prune_weight(module):
    importlib.import_module("torch.nn.utils.prune").l1_unstructured(module, "weight", 0.5)


def _subclass_weight(module):
    module._parameters["weight"] = module.weight.detach().as_subclass(_HalvedTensor)


@pytest.mark.parametrize("patch_first", [False, True], ids=["modify_first", "patch_first"])
@pytest.mark.parametrize(
    ("modify", "name", "reason"),
    [
        (_add_forward_hook, "attn.c_attn", "hook"),
        (_add_pre_hook, "mlp.c_proj", "hook"),
        (_add_backward_hook, "ln_2", "hook"),
        (_override_instance_forward, "mlp", "overridden on the instance"),
        (_parametrize_weight, "mlp.c_fc", "parametrization"),
        (_parametrize_bias, "ln_1", "parametrization"),
        (_prune_weight, "attn.c_proj", "hook"),
        (_subclass_weight, "mlp.c_fc", "weight has the tensor subclass _HalvedTensor"),
    ],
)
def test_modification_runs_and_is_reported(modify, name, reason, patch_first):
    patched, original, name = build_model("gpt2"), build_model("gpt2"), f"transformer.h.0.{name}"
    if patch_first:
        tw.patch(patched)
    for model in (patched, original):
        modify(model.get_submodule(name))
    if not patch_first:
        assert reason in tw.patch(patched).skipped[name]
    assert assert_matches(patched, original, make_inputs("gpt2"))["mlp" if "attn" in name else "linears"] == 1


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "bert",
        "distilbert",
        "vit",
        "qwen3",
        "gemma3",
        "timm_vit",
        "swin",
        "convnext",
        "encoder_layer",
        "sequential",
    ],
)
def test_hook_on_each_module_behaves_as_in_original_model(family):
    """In float64 the operators fall back to PyTorch, which is fast enough to test every module."""
    patched, original = build_model_pair(
        family, torch.float64, **({"init_values": 0.5} if family == "timm_vit" else {})
    )

    def hook(recorded, module, args, kwargs, output):
        recorded.append([tuple(value.shape) for value in args if torch.is_tensor(value)])
        return _perturb(output)

    for name, _ in original.named_modules():
        results, calls = [], ([], [])
        for model, recorded in zip((patched, original), calls, strict=True):
            handle = model.get_submodule(name).register_forward_hook(
                functools.partial(hook, recorded), with_kwargs=True
            )
            with handle:
                results.append(run_step(model, make_inputs(family, torch.float64)))
        assert calls[0] == calls[1], name
        assert_close(*results)


def test_global_hook_runs_for_every_module():
    patched, original = build_model_pair("llama")
    recorded = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: recorded.append(type(module).__name__)):
        assert_matches(patched, original, make_inputs("llama"))
        assert "global module hook" in tw.patch(patched).skipped[""]
    assert recorded[: len(recorded) // 2] == recorded[len(recorded) // 2 :]
    assert assert_matches(patched, original, make_inputs("llama"))["gated_mlp"] == 1


@pytest.mark.parametrize("patch_first", [False, True], ids=["modify_first", "patch_first"])
def test_offloaded_layers_run(patch_first):
    import accelerate

    patched, original = build_model("llama").eval(), build_model("llama").eval()
    if patch_first:
        tw.patch(patched)
    accelerate.cpu_offload(patched, torch.device("cpu"))
    if not patch_first:
        tw.patch(patched)
    assert patched.model.layers[0].mlp.up_proj.weight.is_meta
    with torch.no_grad():
        assert {"rope", "gated_activation", "norm"} <= set(assert_matches(patched, original, make_inputs("llama")))
        tw.unpatch(patched)
        assert assert_matches(patched, original, make_inputs("llama")) == {}


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_run():
    from torch.ao.quantization import quantize_dynamic

    models = build_model_pair("bert")
    for model in models:
        quantize_dynamic(model.eval(), {"bert.encoder.layer.0.intermediate.dense"}, inplace=True)
    assert "quantized" in tw.patch(models[0]).skipped["bert.encoder.layer.0.intermediate.dense"]
    with torch.no_grad():
        counts = assert_matches(*models, make_inputs("bert"), torch.float16)
    assert (counts["linears"], counts["mlp"]) == (1, 0)


def test_subclass_is_not_patched():
    models = build_model("llama"), build_model("llama")

    class Scaled(type(models[0].model.layers[0])):
        def forward(self, *args, **kwargs):
            return _perturb(super().forward(*args, **kwargs))

    for model in models:
        model.model.layers[0].__class__ = Scaled
    assert tw.patch(models[0]).skipped == {"model.layers.0": "is a subclass of LlamaDecoderLayer"}
    assert {"linears", "rope", "gated_mlp"} <= set(assert_matches(*models, make_inputs("llama")))


@pytest.mark.parametrize("patch_first", [False, True], ids=["modify_first", "patch_first"])
@pytest.mark.parametrize(
    ("family", "target", "unfused_operator"),
    [
        ("llama", "transformers.models.llama.modeling_llama:LlamaMLP.forward", "gated_mlp"),
        ("llama", "transformers.models.llama.modeling_llama:LlamaDecoderLayer.forward", None),
        ("llama", "transformers.models.llama.modeling_llama:rotate_half", "rope"),
        ("llama", "transformers.loss.loss_utils:fixed_cross_entropy", "cross_entropy"),
        ("bert", "transformers.models.bert.modeling_bert:BertLayer.feed_forward_chunk", "mlp"),
        ("gpt2", "torch.nn:LayerNorm.forward", "norm"),
    ],
)
def test_monkeypatched_code_runs(family, target, unfused_operator, patch_first, monkeypatch):
    patched, original = build_model(family), build_model(family)
    if patch_first:
        tw.patch(patched)
    library, path = target.split(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(library))
    original_function = getattr(owner, name)

    @functools.wraps(original_function)
    def wrapper(*args, **kwargs):
        return _perturb(original_function(*args, **kwargs)) * 1.5

    monkeypatch.setattr(owner, name, wrapper)
    if not patch_first:
        tw.patch(patched)
    counts = assert_matches(patched, original, make_inputs(family))
    assert (counts["linears"], counts[unfused_operator]) == (1, 0)


def test_method_overridden_on_instance_runs():
    models = build_model_pair("bert")
    for model in models:
        model.bert.encoder.layer[0].feed_forward_chunk = _perturb
    assert assert_matches(*models, make_inputs("bert"))["linears"] == 1


def test_rope_kernel_from_hub_runs():
    pytest.importorskip("kernels")
    models = build_model_pair("llama")
    for model in models:
        hub_function = model.model.layers[0].self_attn._kernel_funcs["rotary_pos_emb"]
        hub_function.forward = types.MethodType(lambda self, q, k, cos, sin: (_perturb(q), k), hub_function)
    counts = assert_matches(*models, make_inputs("llama"))
    assert (counts["rope"], counts["gated_mlp"]) == (0, 1)


class CopiedMLP(nn.Module):
    def __init__(self, original):
        nn.Module.__init__(self)
        self._modules.update(original._modules)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Llama's code, with other annotations and comments."""
        down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return down_proj


class ChangedMLP(nn.Module):
    __init__ = CopiedMLP.__init__

    def forward(self, x):
        down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x))
        return down_proj


def test_rules_match_by_source_fingerprint():
    original = build_model("llama").model.layers[0].mlp
    report = tw.patch(nn.ModuleDict({"copied": CopiedMLP(original), "changed": ChangedMLP(original)}))
    assert report.fused == {"copied": "gated MLP"}
    assert report.skipped["changed"].startswith("no rule matches the source of ChangedMLP.forward (fingerprint ")
