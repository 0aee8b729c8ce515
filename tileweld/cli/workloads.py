"""Operator calls as they are named on the command line, such as `linear 16384x768x3072`."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tileweld as tw
from tileweld.cli import memory
from tileweld.dispatch.operator import as_tuple
from tileweld.settings import InputError

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), torch.float32),
}
_MAX_DIMENSION = 2**31 - 1
_MAX_HEAD_SIZE = 65536  # rope spreads a head over the grid's y dimension, which CUDA limits
# Upper bounds on peak host memory over tensor bytes: PyTorch's rms_norm in bfloat16 takes the most, 7 and 13.
_HOST_FORWARD_FACTOR, _HOST_BACKWARD_FACTOR = 8, 14

_TIMES_SIGN = re.compile(r"(?<=[\dk])\s*[x×*]\s*(?=\d)", re.IGNORECASE)
_TOKEN = re.compile(r"[^\s(\[]*[(\[][^)\]]*\S*|\S+")  # whitespace in brackets does not end a token
_TUPLE = re.compile(r"\((.*)\)|\[(.*)\]|torch\.size\(\[(.*)\]\)")
_DIMENSION = re.compile(r"([0-9]+(?:_[0-9]+)*)(k?)")
_THOUSANDS = re.compile(r"(?<![\d_])\d{1,3}(,\d{3})+(?!\d)")


class OperatorSpec(NamedTuple):
    sizes: str  # a letter for each dimension of the shape on the command line
    arguments: str  # a word for each tensor, with a letter for each dimension; # marks labels, and ! constants
    function: Callable[..., Any]
    may_fuse_gemm_output: bool = False  # whether a GPU can avoid storing the whole M x N matrix


def _run_mlp(x: Tensor, norm_weight: Tensor, norm_bias: Tensor, *layers: Tensor) -> Tensor:
    return tw.mlp(x, *layers, norm=tw.Norm.layer(norm_weight, norm_bias), residual=x)


def _run_gated_mlp(x: Tensor, norm_weight: Tensor, *layers: Tensor) -> Tensor:
    return tw.gated_mlp(x, *layers, norm=tw.Norm.rms(norm_weight), residual=x)


def _run_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return tw.rope(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])


OPERATORS = {
    "gelu": OperatorSpec("MN", "MN", tw.gelu),
    "bias_gelu": OperatorSpec("MN", "MN N", tw.gelu),
    "bias_gelu_tanh": OperatorSpec("MN", "MN N", lambda x, bias: tw.gelu(x, bias, approximate="tanh")),
    "softmax": OperatorSpec("MN", "MN", tw.softmax),
    "log_softmax": OperatorSpec("MN", "MN", tw.log_softmax),
    "causal_softmax": OperatorSpec("BMN", "BMN", lambda x: tw.softmax(x, scale=0.125, causal=True)),
    "layer_norm": OperatorSpec("MN", "MN N N", lambda x, *affine: tw.layer_norm(x, x.shape[-1:], *affine)),
    "rms_norm": OperatorSpec("MN", "MN N", lambda x, weight: tw.rms_norm(x, x.shape[-1:], weight)),
    "add_norm": OperatorSpec(
        "MN", "MN MN N N", lambda x, residual, *affine: tw.add_norm(x, residual, tw.Norm.layer(*affine))
    ),
    "matmul": OperatorSpec("MKN", "MK KN", tw.matmul),
    "linear": OperatorSpec("MKN", "MK NK N", tw.linear),
    "linear_gelu": OperatorSpec("MKN", "MK NK N", lambda *layer: tw.linear(*layer, activation="gelu")),
    "linear_gelu_tanh": OperatorSpec("MKN", "MK NK N", lambda *layer: tw.linear(*layer, activation="gelu_tanh")),
    "layer_norm_linear": OperatorSpec("MKN", "MK K K NK N", tw.layer_norm_linear),
    "layer_norm_linear_gelu": OperatorSpec(
        "MKN", "MK K K NK N", lambda *args: tw.layer_norm_linear(*args, activation="gelu")
    ),
    "mlp": OperatorSpec("MKN", "MK K K NK N KN K", _run_mlp, may_fuse_gemm_output=True),
    "gated_activation": OperatorSpec("MN", "MN MN", tw.gated_activation),
    "gated_mlp": OperatorSpec("MKN", "MK K NK NK KN", _run_gated_mlp, may_fuse_gemm_output=True),
    "rope": OperatorSpec("BLQKD", "BLQD BLKD LD! LD!", _run_rope),
    "cross_entropy": OperatorSpec("MN", "MN M#", tw.cross_entropy),
    "linear_cross_entropy": OperatorSpec("MKN", "MK NK M#", tw.linear_cross_entropy, may_fuse_gemm_output=True),
}


class Workload(NamedTuple):
    operator: str
    sizes: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.operator} {'x'.join(map(str, self.sizes))} {str(self.dtype).removeprefix('torch.')}"

    def create_tensors(self, device: str, requires_grad: bool) -> list[Tensor]:
        spec = OPERATORS[self.operator]
        sizes = dict(zip(spec.sizes, self.sizes, strict=True))

        def create_tensor(word: str) -> Tensor:
            shape = [sizes[letter] for letter in word.rstrip("#!")]
            if "#" in word:
                return torch.randint(sizes["N"], shape, device=device)
            return torch.randn(shape, dtype=self.dtype, device=device, requires_grad=requires_grad and "!" not in word)

        return list(map(create_tensor, spec.arguments.split()))

    def check_memory(self, device: str, backward: bool) -> None:
        """Raise InputError, without allocating, if the tensors do not fit `device`."""
        spec = OPERATORS[self.operator]
        sizes = dict(zip(spec.sizes, self.sizes, strict=True))
        tensor_words = [word.rstrip("#!") for word in spec.arguments.split()]
        if device == "cuda":
            # A lower bound is enough, because a failed GPU allocation raises OutOfMemoryError.
            factor, available_bytes = 2 if backward else 1, torch.cuda.mem_get_info()[1]
        else:
            factor = _HOST_BACKWARD_FACTOR if backward else _HOST_FORWARD_FACTOR
            available_bytes = memory.get_available_host_bytes()
        if spec.sizes == "MKN" and not (device == "cuda" and spec.may_fuse_gemm_output):
            tensor_words.append("MN")  # the GEMM's output
        element_count = sum(math.prod(sizes[letter] for letter in word) for word in tensor_words)
        required_bytes = factor * element_count * self.dtype.itemsize
        if required_bytes > available_bytes:
            raise InputError(
                f"{self} needs an estimated {required_bytes / 2**30:.4g} GiB of {'GPU' if device == 'cuda' else 'host'}"
                f" memory, and the limit is {available_bytes / 2**30:.4g} GiB; use a smaller shape"
            )

    def run(self, device: str, backward: bool) -> None:
        tensors = self.create_tensors(device, backward)
        results = as_tuple(OPERATORS[self.operator].function(*tensors))
        if backward:
            leaves = [tensor for tensor in tensors if tensor.requires_grad]
            torch.autograd.grad(results, leaves, [torch.ones_like(result) for result in results])


def parse_dtypes(text: str) -> list[torch.dtype]:
    names = [name.removeprefix("torch.") for name in re.split(r"[\s,;]+", text.strip().lower())]
    if unknown := [name for name in names if name not in _DTYPES]:
        raise InputError(f"a dtype must be bfloat16, float16 or float32, not {unknown[0]!r}")
    return [_DTYPES[name] for name in names]


def _parse_dimension(text: str, shape_text: str) -> int:
    if not (match := _DIMENSION.fullmatch(text)) or not (digits := match[1].replace("_", "").lstrip("0")):
        comma_advice = "; a comma separates dimensions only in parentheses" if "," in text else ""
        raise InputError(
            f"a shape must be positive integers, such as 16384x768 or (16384, 768), not {shape_text!r}{comma_advice}"
        )
    if text.startswith("0"):
        raise InputError(
            f"{text!r} in {shape_text!r} has a leading zero; write {digits}{match[2].upper()},"
            " or remove the separator before it if that groups thousands"
        )
    # The slice is already over the limit, and int() raises on thousands of digits.
    if (dimension := int(digits[:11]) * (1024 if match[2] else 1)) > _MAX_DIMENSION:
        raise InputError(f"a dimension must be at most {_MAX_DIMENSION}, not {text}")
    return dimension


def parse_shape(text: str) -> tuple[int, ...]:
    """Parse '16384x768', '16Kx768', '(16384, 768)' or 'torch.Size([16384, 768])'."""
    if match := _THOUSANDS.search(text):
        groups = match[0].split(",")
        raise InputError(
            f"the comma in {text!r} is ambiguous; write {''.join(groups)} for one dimension,"
            f" or {'x'.join(group.lstrip('0') or '0' for group in groups)} for {len(groups)}"
        )
    normalized = text.lower()
    if match := _TUPLE.fullmatch(normalized):
        parts = re.split("[,x]", "".join(filter(None, match.groups())).rstrip(", "))
    else:
        parts = normalized.split("x")
    return tuple(_parse_dimension(part.strip(), text) for part in parts)


def _check_shape(operator: str, shape: tuple[int, ...], text: str) -> None:
    letters = OPERATORS[operator].sizes
    if len(shape) != len(letters):
        raise InputError(f"{operator} takes a shape {'x'.join(letters)}, with x between the dimensions, not {text!r}")
    if operator == "rope" and (shape[-1] % 2 or shape[-1] > _MAX_HEAD_SIZE):
        raise InputError(f"rope needs an even head size D of at most {_MAX_HEAD_SIZE}, not {shape[-1]} in {text!r}")


def parse_lines(lines: Iterable[tuple[str, str]], dtypes: Sequence[torch.dtype]) -> list[Workload]:
    """Parse operators, each followed by its shapes. A line is (prefix for its error messages, text)."""
    names = {name.replace("_", ""): name for name in OPERATORS}
    groups: list[tuple[str, str, list[tuple[int, ...]]]] = []
    for location, line in lines:
        for token in _TOKEN.findall(_TIMES_SIGN.sub("x", line)):
            if not (token := token.rstrip(",;")):
                continue
            if operator := names.get(re.sub("[-_+]", "", token.lower())):
                groups.append((location, operator, []))
            elif not groups or re.match(r"(?!torch\.size)[a-z]{2}", token.lower()):
                raise InputError(f"{location}{token!r} is not one of the operators: {', '.join(OPERATORS)}")
            else:
                _, operator, shapes = groups[-1]
                try:
                    shapes.append(parse_shape(token))
                    _check_shape(operator, shapes[-1], token)
                except InputError as error:
                    raise InputError(f"{location}{error}") from None
    for location, operator, shapes in groups:
        if not shapes:
            raise InputError(f"{location}{operator} takes a shape {'x'.join(OPERATORS[operator].sizes)}, and has none")
    return [Workload(operator, shape, dtype) for _, operator, shapes in groups for shape in shapes for dtype in dtypes]


def parse_workloads(words: Sequence[str], dtypes: Sequence[torch.dtype]) -> list[Workload]:
    """The words are joined first, because a shell splits `16384 × 768` at its spaces."""
    return parse_lines([("", " ".join(words))], dtypes)
