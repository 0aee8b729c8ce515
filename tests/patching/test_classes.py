"""Leaf modules keep their exact class, and a class that a user puts on a patched module survives."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tileweld as tw
from tests.cases import DEVICE
from tests.checks import list_operator_calls
from tests.patching.compare import build_model_pair
from tests.patching.models import FAMILIES, WIDTH, build_model, make_inputs

LEAF_FACTORIES = {
    "layer_norm": lambda: nn.LayerNorm(WIDTH, device=DEVICE),
    "rms_norm": lambda: nn.RMSNorm(WIDTH, device=DEVICE),
    "linear": lambda: nn.Linear(WIDTH, 65, device=DEVICE),
}


def copy_by_pickle(module):
    return pickle.loads(pickle.dumps(module))


@pytest.fixture
def x():
    return torch.randn(4, WIDTH, device=DEVICE)


@pytest.fixture(params=LEAF_FACTORIES)
def leaf(request):
    module = LEAF_FACTORIES[request.param]()
    tw.patch(module)
    return module


@pytest.mark.cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_patch_keeps_the_exact_class_of_every_leaf(family):
    patched, original = build_model_pair(family)
    for module, expected in zip(patched.modules(), original.modules(), strict=True):
        assert type(module) is type(expected) or any(module.children())


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy, copy_by_pickle])
def test_copy_of_a_leaf_is_fused_and_independent(leaf, x, make_copy):
    copied, expected = make_copy(leaf), type(leaf).forward(leaf, x)
    copied._parameters = dict(copied._parameters)
    leaf.weight = nn.Parameter(torch.zeros_like(leaf.weight))
    assert type(copied) is type(leaf)
    assert inspect.signature(copied.forward) == inspect.signature(type(leaf).forward.__get__(leaf))
    assert len(list_operator_calls(copied, x)) == 1
    torch.testing.assert_close(copied(x), expected)


def test_data_parallel_replica_uses_its_own_weight(leaf, x):
    replica = leaf._replicate_for_data_parallel()
    for name, parameter in leaf.named_parameters():
        setattr(replica, name, 3 * parameter)
    torch.testing.assert_close(replica(x), type(leaf).forward(replica, x))
    assert not torch.allclose(replica(x), leaf(x))


@pytest.mark.gpu
def test_data_parallel_matches_the_unwrapped_model(x):
    model = nn.Sequential(build_model("sequential"), nn.LayerNorm(WIDTH, device=DEVICE), nn.Tanh())
    tw.patch(model)
    torch.testing.assert_close(nn.DataParallel(model, [0, 0])(x), model(x))


def test_deleted_leaf_is_freed_without_garbage_collection():
    module = LEAF_FACTORIES["linear"]()
    tw.patch(module)
    reference = weakref.ref(module.weight)
    gc.disable()
    try:
        del module
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("make_copy", [lambda module: module, copy.deepcopy])
def test_class_that_replaces_a_leafs_class_runs(leaf, x, make_copy):
    class Negating(type(leaf)):
        def forward(self, input):
            return -super().forward(input)

    expected = -leaf(x)
    leaf.__class__ = Negating
    torch.testing.assert_close(make_copy(leaf)(x), expected)


def test_deep_copy_of_a_parametrized_leaf_uses_its_own_weight(leaf, x):
    parametrize.register_parametrization(leaf, "weight", nn.Tanh())
    copied, expected = copy.deepcopy(leaf), leaf(x)
    nn.init.zeros_(leaf.parametrizations.weight.original)
    torch.testing.assert_close(copied(x), expected)


@pytest.mark.cpu
def test_dynamic_quantization_converts_a_patched_linear():
    model = nn.Sequential(LEAF_FACTORIES["linear"]())
    tw.patch(model)
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert "quantized" in type(quantized[0]).__module__


class Doubling:
    def forward(self, input):
        return 2 * super().forward(input)


def add_mixin(model):
    model.__class__ = type("Mixed", (Doubling, type(model)), {})


def add_subclass(model):
    class Doubled(type(model)):
        def forward(self, input):
            return 2 * super().forward(input)

    model.__class__ = Doubled


@pytest.mark.parametrize("change_class", [add_mixin, add_subclass])
def test_class_added_after_patch_survives_deepcopy_unpatch_and_patch(change_class, x):
    model, original = build_model_pair("sequential")
    change_class(model)
    user_class = type(model)
    for action, expected_calls in ((id, ["mlp"]), (tw.unpatch, []), (tw.patch, ["mlp"])):
        action(model)
        for module in (model, copy.deepcopy(model)):
            assert type(module) is user_class
            assert list_operator_calls(module, x) == expected_calls
            torch.testing.assert_close(module(x), 2 * original(x))


def test_mixin_that_overrides_a_helper_method_runs():
    class WithoutFeedForward:
        def _ff_block(self, input):
            return 0 * input

    models = build_model_pair("encoder_layer")
    for model in models:
        model.__class__ = type("Mixed", (WithoutFeedForward, type(model)), {})
    torch.testing.assert_close(*(model(**make_inputs("encoder_layer")) for model in models))


@pytest.mark.parametrize(
    "build_module",
    [
        lambda: tw.nn.LinearCrossEntropyLoss(WIDTH, 101),
        lambda: tw.nn.MLP(WIDTH, 65, norm="layer"),
        lambda: tw.nn.GatedMLP(WIDTH, 65, norm="rms"),
        lambda: tw.nn.LayerNormLinear(WIDTH, 65),
        lambda: tw.nn.RMSNormLinear(WIDTH, 65),
    ],
)
def test_patch_keeps_tileweld_modules_fused(build_module, x):
    module = build_module().to(DEVICE)
    is_loss = isinstance(module, tw.nn.LinearCrossEntropyLoss)
    arguments = (x, torch.arange(4, device=DEVICE)) if is_loss else (x,)
    expected = list_operator_calls(module, *arguments)
    assert tw.patch(module).skipped == {}
    assert list_operator_calls(module, *arguments) == expected
    assert len(expected) == 1
