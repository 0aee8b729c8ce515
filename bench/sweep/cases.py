"""The random-shape cases, a seeded sample of operator × shape × pass × dtype × layout, and the scaling series."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from bench import operators as op
from bench.case import BenchCase
from bench.sweep import shapes
from bench.sweep.shapes import LayerShape

SCALING_GROUP = "scaling"
_TIMERS = ("device", "wall")
_MAX_ROW_COUNT = 500_000
_DTYPE_WEIGHTS = {torch.bfloat16: 2, torch.float16: 1, torch.float32: 1}
_LAYOUT_WEIGHTS = {"contiguous": 4, "sliced": 1, "transposed": 1}
# These bound a case's run time. The FLOPs are those of the forward GEMMs.
_MAX_TENSOR_BYTES, _MAX_FLOPS, _MAX_FLOAT32_FLOPS = 5e8, 5e11, 4e10
_MAX_FLOAT16_LABELS = 60_000  # PyTorch's loss counts the labels in float16

type CaseFactory = Callable[[int, LayerShape], BenchCase]


def _get_batch_and_length(m: int, shape: LayerShape) -> tuple[int, int]:
    return max(m // shape.length, 1), min(m, shape.length)


CASE_FACTORIES: list[CaseFactory] = [
    lambda m, shape: op.make_gelu_case(m, shape.hidden_width),
    lambda m, shape: op.make_bias_gelu_case(m, shape.hidden_width),
    lambda m, shape: op.make_gated_activation_case(m, shape.hidden_width),
    lambda m, shape: op.make_softmax_case(m, shape.length if m % 2 else shape.num_classes),
    lambda m, shape: op.make_log_softmax_case(m, shape.num_classes),
    lambda m, shape: op.make_causal_softmax_case(*_get_batch_and_length(m, shape), shape.length),
    lambda m, shape: op.make_layer_norm_case(m, shape.width),
    lambda m, shape: op.make_rms_norm_case(m, shape.width),
    lambda m, shape: op.make_add_norm_case(m, shape.width),
    lambda m, shape: op.make_rope_case(
        *_get_batch_and_length(m, shape), shape.num_heads, shape.num_kv_heads, shape.head_dim
    ),
    lambda m, shape: op.make_matmul_case(m, shape.hidden_width, shape.width),
    lambda m, shape: op.make_batched_matmul_case(*_get_batch_and_length(m, shape), shape.head_dim, shape.length),
    lambda m, shape: op.make_linear_case(m, shape.width, shape.num_classes),
    lambda m, shape: op.make_linear_bias_case(m, shape.width, shape.width),
    lambda m, shape: op.make_linear_gelu_case(m, shape.width, shape.hidden_width),
    lambda m, shape: op.make_linears_case(m, shape.width, shape.num_kv_heads * shape.head_dim),
    lambda m, shape: op.make_norm_linear_case(m, shape.width, 3 * shape.width),
    lambda m, shape: op.make_rms_norm_linear_case(m, shape.width, shape.hidden_width),
    lambda m, shape: op.make_mlp_case(m, shape.width, shape.hidden_width),
    lambda m, shape: op.make_gated_mlp_case(m, shape.width, shape.hidden_width),
    lambda m, shape: op.make_cross_entropy_case(m, shape.num_classes),
    lambda m, shape: op.make_linear_cross_entropy_case(m, shape.width, shape.num_classes),
]


def _is_within_limits(case: BenchCase) -> bool:
    sizes, input_dims = case.sizes, [spec.partition(":")[0] for spec in case.input_specs.split()]
    output_dims = [dim for dim in "BMN" if dim in sizes]
    max_numel = max(math.prod(sizes[dim] for dim in dims) for dims in (*input_dims, output_dims))
    gemm_count = sum(len(dims) > 1 for dims in input_dims[1:]) if "K" in sizes else 0
    max_flops = _MAX_FLOAT32_FLOPS if case.dtype == torch.float32 else _MAX_FLOPS
    if "labels" in case.input_specs and case.dtype == torch.float16 and sizes["M"] > _MAX_FLOAT16_LABELS:
        return False
    return (
        max_numel * case.dtype.itemsize <= _MAX_TENSOR_BYTES and 2 * gemm_count * math.prod(sizes.values()) <= max_flops
    )


def _sample_case(rng: random.Random, make_case: CaseFactory, as_module: bool) -> BenchCase:
    dtype, layout = (
        rng.choices(list(weights), list(weights.values()))[0] for weights in (_DTYPE_WEIGHTS, _LAYOUT_WEIGHTS)
    )
    skipped_pass = {rng.choice(("forward_targets", "training_targets")): None}
    while True:
        shape, m = shapes.sample_shape(rng), shapes.sample_log_uniform(rng, 1, _MAX_ROW_COUNT)
        while m:
            case = replace(make_case(m, shape), dtype=dtype, layout=layout, as_module=as_module, **skipped_pass)
            if _is_within_limits(case):
                return case
            m //= 2


def _generate_cases(seed: int) -> Iterator[BenchCase]:
    """Yield distinct cases indefinitely. Every function and module occurs once before any repeats."""
    rng, example_shape = random.Random(seed), shapes.MODEL_SHAPES["GPT-2"]
    variants = [(make_case, False) for make_case in CASE_FACTORIES]
    variants += [(make_case, True) for make_case in CASE_FACTORIES if make_case(1, example_shape).module_factories]
    seen_names = set()
    while True:
        for make_case, as_module in rng.sample(variants, len(variants)):
            case = _sample_case(rng, make_case, as_module)
            if (name := case.get_name("device")) not in seen_names:
                seen_names.add(name)
                yield replace(case, timers=_TIMERS, group=f"seed {seed}")


def sample_cases(seed: int, count: int) -> list[BenchCase]:
    """The sample for a smaller `count` is a prefix of that for a larger one."""
    return list(itertools.islice(_generate_cases(seed), count))


def get_scaling_cases() -> list[BenchCase]:
    """Each operator's series starts at M = 8 and multiplies M by 10 at each step."""
    series: list[tuple[Callable[..., BenchCase], tuple[int, ...], int]] = [
        (op.make_bias_gelu_case, (3072,), 5),
        (op.make_softmax_case, (2048,), 5),
        (op.make_layer_norm_case, (1024,), 5),
        (op.make_rms_norm_case, (2048,), 5),
        (op.make_cross_entropy_case, (32000,), 4),
        (op.make_linear_case, (1024, 4096), 5),
        (op.make_norm_linear_case, (128, 384), 6),
        (op.make_mlp_case, (768, 3072), 5),
        (op.make_gated_mlp_case, (2048, 8192), 4),
        (op.make_linear_cross_entropy_case, (768, 50257), 4),
    ]
    cases = (make_case(8 * 10**step, *sizes) for make_case, sizes, step_count in series for step in range(step_count))
    return [replace(case, timers=_TIMERS, group=SCALING_GROUP) for case in cases]
