import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tileweld as tw
from tests.cases import DEVICE
from tests.checks import list_kernel_names

DROP_INS = [
    ("GELU", {"approximate": "tanh"}),
    ("Softmax", {"dim": 1}),
    ("LogSoftmax", {"dim": -1}),
    ("Linear", {"in_features": 24, "out_features": 9}),
    ("Linear", {"in_features": 24, "out_features": 9, "bias": False}),
    ("LayerNorm", {"normalized_shape": [5, 24], "eps": 1e-3, "bias": False}),
    ("LayerNorm", {"normalized_shape": 24, "elementwise_affine": False}),
    ("RMSNorm", {"normalized_shape": 24}),
]


def _run_forward_backward(module, function=None):
    torch.manual_seed(1)
    x = torch.randn(3, 5, 24, device=DEVICE, requires_grad=True)
    out = (function or module)(x)
    return out, *torch.autograd.grad(out, [x, *module.parameters()], torch.randn_like(out))


@pytest.mark.parametrize(("name", "arguments"), DROP_INS)
def test_drop_in_matches_torch_module(name, arguments):
    modules = []
    for library in (tw.nn, nn):
        torch.manual_seed(0)
        modules.append(getattr(library, name)(**arguments).to(DEVICE))
    drop_in, original = modules
    assert isinstance(drop_in, type(original))
    torch.testing.assert_close(drop_in.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert list_kernel_names(drop_in, torch.randn(3, 5, 24, device=DEVICE))
    for module in (drop_in, copy.deepcopy(drop_in), pickle.loads(pickle.dumps(drop_in))):
        torch.testing.assert_close(_run_forward_backward(module), _run_forward_backward(original))


def test_softmax_without_dim_matches_torch():
    x = torch.randn(2, 3, 4, device=DEVICE)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        torch.testing.assert_close(tw.nn.Softmax()(x), torch.softmax(x, 0))


def _build_sequential(norm):
    return nn.Sequential(norm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24)).to(DEVICE)


def _build_block(block_type, sequential):
    """Return the fused block, and an unfused function of the same modules."""
    norm, linear1, activation, linear2 = sequential
    if block_type is tw.nn.MLP:
        return block_type.from_modules(
            linear1, linear2, norm=norm, activation=activation, residual=True
        ), lambda x: x + sequential(x)
    return block_type.from_modules(norm, linear1, activation), sequential[:3]


BLOCKS = [(tw.nn.LayerNormLinear, nn.LayerNorm), (tw.nn.RMSNormLinear, nn.RMSNorm), (tw.nn.MLP, nn.LayerNorm)]


@pytest.mark.parametrize(("block_type", "norm"), BLOCKS)
def test_block_shares_and_matches_its_modules(block_type, norm):
    sequential = _build_sequential(norm)
    block, unfused = _build_block(block_type, sequential)
    assert set(block.parameters()) <= set(sequential.parameters())
    assert len(tw.explain(block, torch.randn(2, 24, device=DEVICE)).calls) == 1
    torch.testing.assert_close(_run_forward_backward(block), _run_forward_backward(block, unfused))


@pytest.mark.parametrize(("block_type", "norm"), BLOCKS)
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("modification", ["hook", "parametrization"])
def test_block_runs_child_hooks_and_parametrizations(block_type, norm, index, modification):
    sequential = _build_sequential(norm)
    block, unfused = _build_block(block_type, sequential)
    if modification == "hook":
        sequential[index].register_forward_hook(lambda module, inputs, output: 2 * output)
    else:
        parametrize.register_parametrization(sequential[index], "weight", nn.Tanh())
    torch.testing.assert_close(_run_forward_backward(block), _run_forward_backward(block, unfused))


@pytest.mark.parametrize("modification", [None, "bias", "gate", "down", "norm"])
def test_gated_mlp_matches_its_modules_and_runs_hooks(modification):
    norm, gate, up, down = (
        nn.RMSNorm(24),
        nn.Linear(24, 40, False),
        nn.Linear(24, 40, modification == "bias"),
        nn.Linear(40, 24, False),
    )
    block = tw.nn.GatedMLP.from_modules(gate, up, down, norm=norm, residual=True).to(DEVICE)
    if modification in ("gate", "down", "norm"):
        getattr(block, modification).register_forward_hook(lambda module, inputs, output: 2 * output)
    if modification is None:
        assert list(block.state_dict()) == list(tw.nn.GatedMLP(24, 40, norm="rms").state_dict())
        assert [call.name for call in tw.explain(block, torch.randn(2, 24, device=DEVICE)).calls] == ["gated_mlp"]
    expected = _run_forward_backward(block, lambda x: x + down(nn.functional.silu(gate(norm(x))) * up(norm(x))))
    torch.testing.assert_close(_run_forward_backward(block), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("hooked", [None, "linear", "loss"])
def test_loss_modules_match_torch(hooked):
    options = {"weight": torch.rand(9), "ignore_index": 1, "reduction": "none", "label_smoothing": 0.1}
    linear, loss, target = nn.Linear(24, 9), nn.CrossEntropyLoss(**options), torch.randint(9, (3, 5), device=DEVICE)
    block = tw.nn.LinearCrossEntropyLoss.from_modules(linear, loss, softcap=2.0).to(DEVICE)
    drop_in = tw.nn.CrossEntropyLoss(**options).to(DEVICE)
    if hooked:
        for module in (linear,) if hooked == "linear" else (loss, drop_in):
            module.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert list(block.state_dict()) == list(tw.nn.LinearCrossEntropyLoss(24, 9, True, **options).state_dict())
    expected = _run_forward_backward(block, lambda x: loss((2 * torch.tanh(linear(x) / 2)).mT, target))
    torch.testing.assert_close(_run_forward_backward(block, lambda x: block(x, target)), expected)
    with pytest.raises(ValueError, match="one label per token"):
        _run_forward_backward(block, lambda x: block(x, target.T))
    assert copy.deepcopy(block).half()(torch.randn(3, 5, 24, device=DEVICE).half(), target).dtype == torch.float32
    torch.testing.assert_close(
        _run_forward_backward(block, lambda x: drop_in((2 * torch.tanh(linear(x) / 2)).mT, target)), expected
    )


@pytest.mark.parametrize(("block_type", "norm"), BLOCKS)
def test_block_calls_children_under_global_hook(block_type, norm):
    sequential, hooked_modules = _build_sequential(norm), []
    block, _ = _build_block(block_type, sequential)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: hooked_modules.append(module)):
        _run_forward_backward(block)
    assert hooked_modules[:2] == list(sequential[:2])


def test_block_initialization_and_names_match_its_modules():
    torch.manual_seed(0)
    block = tw.nn.MLP(24, 40, norm="layer")
    torch.manual_seed(0)
    sequential = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24))
    assert list(block.state_dict()) == [
        f"{child_name}.{name}" for child_name in ("norm", "linear1", "linear2") for name in ("weight", "bias")
    ]
    torch.testing.assert_close(list(block.parameters()), list(sequential.parameters()), rtol=0, atol=0)


def test_block_rejects_invalid_norm_and_activation():
    with pytest.raises(TypeError, match=r"norm must be a torch\.nn\.LayerNorm"):
        tw.nn.LayerNormLinear.from_modules(nn.RMSNorm(4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="activation must be"):
        tw.nn.MLP(4, activation=nn.Tanh())
    with pytest.raises(ValueError, match="approximate='exact'"):
        tw.nn.MLP(4, activation=nn.GELU("exact"))
    with pytest.raises(ValueError, match="norm must be"):
        tw.nn.MLP(4, norm="batch")


def test_block_rejects_activation_subclass():
    class Doubled(nn.GELU):
        def forward(self, input):
            return 2 * super().forward(input)

    with pytest.raises(ValueError, match="activation"):
        tw.nn.MLP(8, activation=Doubled())
    assert tw.nn.MLP(8, activation=tw.nn.GELU("tanh")).activation == "gelu_tanh"


@pytest.mark.parametrize(("block_type", "layer_count"), [(tw.nn.MLP, 2), (tw.nn.GatedMLP, 3)])
def test_from_modules_requires_norm_module(block_type, layer_count):
    with pytest.raises(TypeError, match="norm must be"):
        block_type.from_modules(*[nn.Linear(8, 8)] * layer_count, norm="layer")
