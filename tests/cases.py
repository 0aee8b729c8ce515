"""Pairs each operator with an independent PyTorch reference. The contract suite runs on every entry of CASES."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tileweld as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# For torch.compile. On the CPU, Inductor needs a C++ compiler and adds nothing to what is tested.
COMPILE_BACKEND = os.environ.get("TILEWELD_TEST_BACKEND", "inductor" if DEVICE == "cuda" else "aot_eager")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x) ** 2,
}


@dataclass
class Case:
    """A call of an operator.

    `shapes` has one word per argument and one letter per dimension: b is the batch size, m the row count, k the input
    features, n the output features and h the head count. The suffix ? marks a boolean mask, and # labels of n classes.
    """

    name: str
    shapes: str
    function: Callable
    reference: Callable
    invalid_argument: str | None = None  # the text that an error must contain if the second argument has a bad shape
    # Quantize the inputs so that their products and sums are exact. The error of a peaked softmax comes from the
    # rounding of a few logits, so its ratio to PyTorch's is random. The cases for `linear` test that rounding.
    quantize_inputs: bool = False

    def get_input_specs(self, dtype, **sizes):
        """Return the (shape, dtype) of each argument."""
        sizes = {"b": 2, "m": 19, "k": 40, "n": 56, "h": 3, "1": 1} | sizes
        suffix_dtypes = {"?": torch.bool, "#": torch.int64}
        return [
            ([sizes[letter] for letter in word.rstrip("?#")], suffix_dtypes.get(word[-1], dtype))
            for word in self.shapes.split()
        ]

    def make_inputs(self, dtype=torch.float32, device=DEVICE, **sizes):
        tensors = []
        for word, (shape, input_dtype) in zip(self.shapes.split(), self.get_input_specs(dtype, **sizes), strict=True):
            tensor = torch.randn(shape, device=device)
            if word in ("nk", "kn", "kk"):
                tensor /= max(shape[1], 1) ** 0.5
            if self.quantize_inputs:
                tensor = (tensor * 32).round() / 32
            if input_dtype == torch.int64:
                labels = torch.randint(sizes.get("n", 56), shape, device=device)
                tensor = labels.where(torch.arange(labels.numel(), device=device).view(shape) % 7 != 6, -100)
            tensors.append(tensor > -1.5 if input_dtype == torch.bool else tensor.to(input_dtype))
        return tensors


def _apply_layer_norm(x, weight, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _apply_rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _apply_gemma_norm(x, weight):
    compute_dtype = torch.promote_types(x.dtype, torch.float32)
    return _apply_rms_norm(x.to(compute_dtype), 1 + weight.to(compute_dtype)).to(x.dtype)


def _apply_causal_mask(x):
    query_count, key_count = x.shape[-2:]
    future = torch.ones(query_count, key_count, dtype=torch.bool, device=x.device).triu(key_count - query_count + 1)
    return x.masked_fill(future, -torch.inf)


def _make_mlp_case(recompute):
    return Case(
        "mlp_recomputed" if recompute else "mlp",
        "bmk nk n kn k k k",
        lambda x, w1, b1, w2, b2, g, b: tw.mlp(
            x, w1, b1, w2, b2, norm=tw.Norm.layer(g, b), residual=x, recompute=recompute
        ),
        lambda x, w1, b1, w2, b2, g, b: F.linear(F.gelu(F.linear(_apply_layer_norm(x, g, b), w1, b1)), w2, b2) + x,
        "weight1",
    )


def _make_gated_mlp_case(recompute):
    def compute_expected(x, gate, up, down, g):
        normed = _apply_rms_norm(x, g)
        return F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down) + x

    return Case(
        "gated_mlp_recomputed" if recompute else "gated_mlp",
        "bmk nk nk kn k",
        lambda x, gate, up, down, g: tw.gated_mlp(
            x, gate, up, down, norm=tw.Norm.rms(g), residual=x, recompute=recompute
        ),
        compute_expected,
        "gate",
    )


def apply_rope(x, cos, sin):
    """Rotate the first `cos.shape[-1]` features of each head, as transformers does."""
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = x.chunk(2, -1)
    return torch.cat((x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None], rest), -1)


def _bind_angles(function):
    """Bind `cos` and `sin`, since the suite differentiates every argument. Their values are exact in all dtypes."""

    def rotate_heads(q, k):
        length, features = q.shape[-2], q.shape[-1] // 2 * 2
        positions = torch.arange(length * features, device=q.device).view(1, length, features)
        return function(q, k, *((positions * prime % 61 / 32 - 0.984375).to(k.dtype) for prime in (7, 11)))

    return rotate_heads


def compute_head_loss(x, head, target, bias=None, softcap=None, **options):
    logits = F.linear(x, head, bias).flatten(0, -2)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(logits, target.flatten(), **options)
    return losses.view(target.shape) if losses.ndim else losses


def _cast_to_logits_dtype(loss, x):
    """Both losses are float32 but come from rounded logits, so the tolerance must be that of the logits' dtype."""
    return loss.to(torch.get_autocast_dtype(DEVICE) if torch.is_autocast_enabled(DEVICE) else x.dtype)


def _make_head_loss_case(name, chunked, **options):
    def compute_actual(x, weight, target, bias):
        # Size the chunks as a fraction of the tokens, so that a large problem does not have thousands of them.
        chunk_bytes = 4096 if torch.compiler.is_compiling() else (target.numel() // 3 + 1) * (weight.shape[0] + 63) * 2
        loss = tw.linear_cross_entropy(
            x, weight, target, bias, working_bytes=chunk_bytes if chunked else 2**30, **options
        )
        return _cast_to_logits_dtype(loss, x)

    def compute_expected(x, *others):
        return _cast_to_logits_dtype(compute_head_loss(x, *others, **options), x)

    return Case(name, "bmk nk bm# n", compute_actual, compute_expected, "linear_weight", quantize_inputs=True)


CASES = [
    Case("gelu", "bmk", tw.gelu, F.gelu),
    Case("bias_gelu", "bmk k", tw.gelu, lambda x, b: F.gelu(x + b), "bias"),
    Case(
        "bias_gelu_tanh",
        "bmk k",
        lambda x, b: tw.gelu(x, b, approximate="tanh"),
        lambda x, b: F.gelu(x + b, approximate="tanh"),
        "bias",
    ),
    Case("softmax", "bmk", tw.softmax, lambda x: torch.softmax(x, -1)),
    Case("softmax_middle", "bmk", lambda x: tw.softmax(x, 1), lambda x: torch.softmax(x, 1)),
    Case("log_softmax", "bmk", tw.log_softmax, lambda x: torch.log_softmax(x, -1)),
    Case(
        "causal_softmax",
        "bmk",
        lambda x: tw.softmax(x, scale=0.25, causal=True),
        lambda x: torch.softmax(_apply_causal_mask(x * 0.25), -1),
    ),
    Case(
        "masked_softmax",
        "bhmk b11k?",
        lambda x, mask: tw.softmax(x, mask=mask),
        lambda x, mask: torch.softmax(x.masked_fill(~mask, -torch.inf), -1),
        "mask",
    ),
    Case(
        "biased_softmax",
        "bhmk h1k",
        lambda x, bias: tw.softmax(x, scale=0.5, mask=bias),
        lambda x, bias: torch.softmax(x * 0.5 + bias, -1),
        "mask",
    ),
    Case("layer_norm", "bmk k k", lambda x, w, b: tw.layer_norm(x, x.shape[-1:], w, b), _apply_layer_norm, "weight"),
    Case("rms_norm", "bmk k", lambda x, w: tw.rms_norm(x, x.shape[-1:], w, 1e-6), _apply_rms_norm, "weight"),
    Case(
        "add_norm",
        "bmk bmk k k",
        lambda x, r, w, b: tw.add_norm(x, r, tw.Norm.layer(w, b)),
        lambda x, r, w, b: (_apply_layer_norm(x + r, w, b), x + r),
        "residual",
    ),
    Case("matmul", "mk kn", tw.matmul, torch.matmul, "other"),
    Case("broadcast_matmul", "b1mk hkn", tw.matmul, torch.matmul, "other"),
    Case("linear", "bmk nk n", tw.linear, F.linear, "weight"),
    Case(
        "layer_norm_linear",
        "bmk k k nk n",
        lambda *arguments: tw.layer_norm_linear(*arguments, activation="gelu"),
        lambda x, g, b, w, c: F.gelu(F.linear(_apply_layer_norm(x, g, b), w, c)),
        "norm_weight",
    ),
    Case(
        "residual_linear",
        "bmk nk k bmn",
        lambda x, w, g, r: tw.linear(x, w, norm=tw.Norm.rms(g, weight_offset=1.0), activation="silu", residual=r),
        lambda x, w, g, r: F.silu(F.linear(_apply_gemma_norm(x, g), w)) + r,
        "weight",
    ),
    Case(
        "linears",
        "bmk nk kk nk n k k",
        lambda x, q, k, v, qb, kb, g: tw.linears(x, [q, k, v], [qb, kb, None], norm=tw.Norm.rms(g)),
        lambda x, q, k, v, qb, kb, g: tuple(
            F.linear(_apply_rms_norm(x, g), *pair) for pair in ((q, qb), (k, kb), (v, None))
        ),
        "weight0",
    ),
    _make_mlp_case(recompute=False),
    _make_mlp_case(recompute=True),
    Case("gated_activation", "bmk bmk", tw.gated_activation, lambda gate, up: F.silu(gate) * up, "up"),
    _make_gated_mlp_case(recompute=False),
    _make_gated_mlp_case(recompute=True),
    Case(
        "rope",
        "bhmk b1mk",
        _bind_angles(tw.rope),
        _bind_angles(lambda q, k, cos, sin: (apply_rope(q, cos, sin), apply_rope(k, cos, sin))),
        "k has shape",
    ),
    Case("cross_entropy", "mn m#", tw.cross_entropy, F.cross_entropy, "target"),
    Case(
        "capped_cross_entropy",
        "bnm bm#",
        lambda x, target: tw.cross_entropy(x, target, softcap=5.0, label_smoothing=0.25, reduction="none"),
        lambda x, target: F.cross_entropy(5 * torch.tanh(x / 5), target, label_smoothing=0.25, reduction="none"),
        "target",
    ),
    _make_head_loss_case("linear_cross_entropy", chunked=False),
    _make_head_loss_case("chunked_cross_entropy", chunked=True, label_smoothing=0.125),
    _make_head_loss_case("per_token_cross_entropy", chunked=True, reduction="none"),
]
CASES_BY_NAME = {case.name: case for case in CASES}
