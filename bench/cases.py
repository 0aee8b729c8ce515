"""The cases of `python -m bench` and their performance targets, all in bfloat16."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench import baselines
from bench import operators as op
from bench.case import BenchCase
from bench.targets import BEST_OF_THREE


def _generate_row_kernel_cases() -> Iterator[BenchCase]:
    for approximate in ("none", "tanh"):
        case = replace(
            op.make_bias_gelu_case(16384, 3072, approximate), extra_baselines={"op-by-op": op.compute_gelu_op_by_op}
        )
        yield replace(case, forward_targets={"op-by-op": 9, "compile": 1.1}, training_targets={"compile": 1.2})
    parity = {"best": 0.97}
    yield replace(op.make_softmax_case(65536, 1024), forward_targets=parity, training_targets=parity)
    yield replace(op.make_softmax_case(8192, 8192), forward_targets=parity, training_targets=parity)
    yield replace(op.make_softmax_case(2048, 50257), forward_targets={"best": 1.25}, training_targets={"best": 1.6})
    yield replace(op.make_softmax_case(1024, 131072), forward_targets={"QuACK": 0.9}, training_targets={"QuACK": 0.9})
    yield replace(
        op.make_causal_softmax_case(64, 1024, 1024), forward_targets={"best": 1.15}, training_targets={"best": 1.15}
    )
    for sizes in ((32768, 768), (16384, 4096)):
        yield replace(op.make_layer_norm_case(*sizes), forward_targets=parity, training_targets={"best": 1.2})


def _generate_gemm_cases() -> Iterator[BenchCase]:
    for sizes in ((16384, 768, 3072), (8192, 2048, 16384), (8192, 8192, 8192), (16, 4096, 12288)):
        for case in (op.make_matmul_case(*sizes), op.make_linear_case(*sizes)):
            yield replace(case, forward_targets={"eager": 1.0}, training_targets=None, has_compile_baseline=False)
    for sizes in ((16384, 768, 50257), (4097, 4097, 4097)):
        yield replace(op.make_matmul_case(*sizes), forward_targets={"eager": 4}, training_targets=None)
        yield replace(
            op.make_linear_case(*sizes),
            forward_targets={"eager": 4},
            training_targets=None,
            has_compile_baseline=False,
            extra_baselines={},
        )


def _generate_fused_layer_cases(max_autotune: bool) -> Iterator[BenchCase]:
    def set_speedup_targets(case: BenchCase, forward: float, training: float | None = None) -> BenchCase:
        return replace(case, forward_targets={"best": forward}, training_targets=training and {"best": training})

    def make_mlp_case(row_count: int, width: int) -> BenchCase:
        case = op.make_mlp_case(row_count, width, 4 * width)
        # A separate function, since torch.compile keeps one mode per function. The timer captures the CUDA graph.
        compiled = baselines.compile_static(lambda *tensors: case.eager(*tensors), "max-autotune-no-cudagraphs")
        return replace(case, extra_baselines={"max-autotune": compiled}) if max_autotune else case

    case = op.make_norm_linear_case(16384, 768, 2304)
    yield replace(case, forward_targets={"eager": 1.3, "compile": 1.1}, training_targets={"eager": 1.3, "compile": 1.0})
    yield set_speedup_targets(op.make_norm_linear_case(8192, 4096, 12288), 1.0, 1.0)
    yield replace(
        op.make_linear_gelu_case(16384, 768, 3072),
        forward_targets={"compile": 1.5, "QuACK": 0.9},
        training_targets=None,
    )
    yield replace(
        op.make_linear_gelu_case(8192, 2048, 16384),
        forward_targets={"compile": 1.2, "QuACK": 0.95},
        training_targets=None,
    )
    yield set_speedup_targets(make_mlp_case(16384, 768), 1.3, 1.2)
    yield set_speedup_targets(make_mlp_case(8192, 4096), 1.05, 1.05)
    yield set_speedup_targets(make_mlp_case(262144, 128), 2.6, 2)
    yield set_speedup_targets(make_mlp_case(8, 768), 1.5)
    yield set_speedup_targets(op.make_norm_linear_case(262144, 128, 384), 1.3, 1.5)
    yield set_speedup_targets(op.make_norm_linear_case(1, 768, 3072, gelu=True), 1.8)
    yield set_speedup_targets(op.make_norm_linear_case(16, 4096, 12288, gelu=True), 1.05)


def _generate_language_model_cases() -> Iterator[BenchCase]:
    for sizes in ((32768, 768), (16384, 4096)):
        yield replace(op.make_rms_norm_case(*sizes), training_targets={"best": 1.0})
    sizes, training = (8192, 2048, 8192), {BEST_OF_THREE: 1.05, "memory of compile": 1}
    yield replace(op.make_gated_mlp_case(*sizes), forward_targets={BEST_OF_THREE: 1.12}, training_targets=training)
    yield replace(
        op.make_gated_mlp_case(*sizes, recompute=True),
        forward_targets=None,
        training_targets={"memory of Liger": 0.999},
    )
    yield replace(op.make_rope_case(4, 2048, 32, 8, 64), training_targets={"peak bandwidth": 0.85})
    yield replace(op.make_cross_entropy_case(8192, 128256), training_targets={"peak bandwidth": 0.85})
    for (row_count, width, num_classes), targets in {
        (16384, 768, 50257): {BEST_OF_THREE: 1.2, "MiB": 800},
        (8192, 2048, 128256): {BEST_OF_THREE: 0.95, "Liger": 1.7, "MiB": 2000},
    }.items():
        yield replace(
            op.make_linear_cross_entropy_case(row_count, width, num_classes),
            forward_targets=None,
            training_targets=targets,
        )
        max_mib = targets["MiB"] + 9 * row_count * width * 2 / 2**20  # only the input gradient may grow
        yield replace(
            op.make_linear_cross_entropy_case(10 * row_count, width, num_classes),
            forward_targets=None,
            training_targets={"MiB": max_mib},
            has_baselines=False,
        )


def _generate_wall_time_cases() -> Iterator[BenchCase]:
    case = op.make_norm_linear_case(8, 768, 3072, gelu=True)
    yield replace(case, timers=("wall",), forward_targets={"best": 2}, training_targets={"best": 1.2})
    function_cases = (
        op.make_gelu_case(8, 768),
        op.make_softmax_case(8, 768),
        op.make_layer_norm_case(8, 768),
        op.make_matmul_case(8, 768, 768),
    )
    square_linear = replace(op.make_linear_bias_case(8, 768, 768), sizes={"M": 8, "K": 768}, input_specs="MK KK K")
    module_cases = (replace(case, as_module=True) for case in (op.make_layer_norm_case(8, 768), square_linear))
    targets: Any = {"forward_targets": {"extra µs": 5}, "training_targets": {"eager": 1 / 1.5}}
    for case in (*function_cases, op.make_linear_case(512, 768, 768), *module_cases):
        yield replace(case, timers=("wall",), has_compile_baseline=False, extra_baselines={}, **targets)


def _generate_untuned_cases() -> Iterator[BenchCase]:
    """Shapes without targets, which neither the kernels nor the built-in table were tuned on."""
    for case in (
        op.make_bias_gelu_case(1500, 5120),
        op.make_softmax_case(37824, 197),
        op.make_softmax_case(5, 151936),
        op.make_layer_norm_case(100352, 96),
        op.make_layer_norm_case(700, 5120),
        op.make_linear_case(1000, 1280, 5120),
        op.make_linear_case(25216, 384, 1152),
        op.make_linear_case(3, 5120, 13824),
        op.make_batched_matmul_case(192, 512, 64, 512),
        op.make_mlp_case(100352, 192, 768),
        op.make_mlp_case(3000, 1152, 4608),
    ):
        yield replace(case, has_compile_baseline=False, extra_baselines={})


def get_all_cases(max_autotune: bool = False) -> list[BenchCase]:
    return [
        *_generate_row_kernel_cases(),
        *_generate_gemm_cases(),
        *_generate_fused_layer_cases(max_autotune),
        *_generate_language_model_cases(),
        *_generate_wall_time_cases(),
        *_generate_untuned_cases(),
    ]
