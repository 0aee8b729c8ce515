"""Every configuration that the autotuner may select is accurate, not only the cost model's best estimate."""

import ctypes
import itertools

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE, Case
from tests.checks import (
    assert_accurate,
    assert_within_contract,
    evaluate,
    list_kernel_names,
    make_grad_outputs,
    to_float64,
)
from tileweld import settings
from tileweld.autotune import cache
from tileweld.autotune.composite import CompositeTask
from tileweld.dispatch import records
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.kernels import fused_mlp
from tileweld.kernels.gemm import GemmTask, cublas
from tileweld.kernels.gemm.generic import gemv
from tileweld.kernels.gemm.sm90 import config as sm90
from tileweld.planning.task import Task
from tileweld.runtime import compiler

_TRANSPOSED = Case("transposed", "km nk", lambda a, b: tw.matmul(a.T, b.T), lambda a, b: a.T @ b.T)
_ON_GPU = not settings.is_interpreting()  # persistent kernels need several tiles per SM; the interpreter has 2 SMs
PROBLEMS = {
    "gelu": ("bias_gelu", {"b": 1, "m": 70, "k": 1100}),
    "softmax": ("softmax", {"b": 1, "m": 9, "k": 504}),
    "unaligned softmax": ("causal_softmax", {"b": 2, "m": 12, "k": 197}),
    "odd softmax": ("masked_softmax", {"b": 2, "m": 37, "k": 43}),
    "long softmax": ("softmax", {"b": 1, "m": 304 if _ON_GPU else 2, "k": 20012}),
    "long log-softmax": ("log_softmax", {"b": 1, "m": 2, "k": 8200}),
    "tall softmax": ("softmax_middle", {"m": 150, "k": 70}),
    "layer norm": ("layer_norm", {"b": 1, "m": 3000 if _ON_GPU else 45, "k": 768}),
    "wide norm": ("rms_norm", {"b": 1, "m": 5, "k": 16400}),
    "GEMM": ("matmul", {"m": 2504, "k": 328, "n": 2312} if _ON_GPU else {"m": 72, "k": 136, "n": 72}),
    "long-K GEMM": ("transposed", {"m": 136 if _ON_GPU else 24, "k": 1032, "n": 72 if _ON_GPU else 24}),
    "unaligned GEMM": ("matmul", {"m": 1001, "k": 515, "n": 1027} if _ON_GPU else {"m": 67, "k": 131, "n": 33}),
    "bias gradient": (
        "linear",
        {"b": 1, "m": 5000, "k": 392, "n": 1096} if _ON_GPU else {"b": 1, "m": 70, "k": 24, "n": 24},
    ),
    "uneven split-K": (
        "linear",
        {"b": 1, "m": 6000, "k": 776, "n": 2200} if _ON_GPU else {"b": 1, "m": 8, "k": 8, "n": 8},
    ),
    "batched GEMM": ("broadcast_matmul", {"m": 136, "k": 72, "n": 136} if _ON_GPU else {"m": 24, "k": 24, "n": 24}),
    "few rows": ("layer_norm_linear", {"b": 1, "m": 5, "k": 1032 if _ON_GPU else 264, "n": 40}),
    "three weights": (
        "linears",
        {"b": 1, "m": 1300, "k": 264, "n": 392} if _ON_GPU else {"b": 1, "m": 20, "k": 24, "n": 40},
    ),
    "three long-K weights": (
        "linears",
        {"b": 1, "m": 130, "k": 776, "n": 264} if _ON_GPU else {"b": 1, "m": 9, "k": 264},
    ),
    "wide mlp": ("mlp", {"b": 1, "m": 4100, "k": 264, "n": 1416} if _ON_GPU else {"b": 1, "m": 20, "k": 264, "n": 24}),
    "back-to-back mlp": (
        "mlp",
        {"b": 1, "m": 40000 if _ON_GPU else 70, "k": 96 if _ON_GPU else 24, "n": 136 if _ON_GPU else 40},
    ),
    "back-to-back norm": (
        "layer_norm_linear",
        {"b": 1, "m": 40000, "k": 96, "n": 200} if _ON_GPU else {"b": 1, "m": 70, "k": 24},
    ),
    "gated mlp": (
        "gated_mlp",
        {"b": 1, "m": 4100, "k": 264, "n": 1416} if _ON_GPU else {"b": 1, "m": 20, "k": 40, "n": 72},
    ),
    "few gated rows": ("gated_mlp_recomputed", {"b": 1, "m": 3, "k": 264, "n": 40}),
    "rope": ("rope", {"h": 5, "m": 70, "k": 48}),
    "loss": ("cross_entropy", {"m": 300 if _ON_GPU else 3, "n": 17001}),
    "transposed loss": ("capped_cross_entropy", {"b": 2, "m": 24, "n": 2100 if _ON_GPU else 530}),
    "loss in place": ("per_token_cross_entropy", {"b": 1, "m": 900 if _ON_GPU else 5, "k": 16, "n": 9001}),
    "back-to-back linear": (
        "residual_linear",
        {"b": 1, "m": 200 if _ON_GPU else 70, "k": 96 if _ON_GPU else 24, "n": 136 if _ON_GPU else 40},
    ),
}
# In these problems, only tasks whose tuning key contains one of the words are varied. Other problems cover the rest.
VARIED = {
    # Only the GPU's problem is large enough for its operands to be copied into padded rows.
    "unaligned GEMM": ("Pointwise", "row b=bfloat16:row") if _ON_GPU else ("row b=bfloat16:unaligned-row",),
    "batched GEMM": ("row b=bfloat16:row",),
    "bias gradient": ("bias", "sums"),
    "uneven split-K": ("sums",),
    "few rows": ("norm", "gelu"),
    **dict.fromkeys(("three weights", "three long-K weights"), ("extra_n_segments", "extra_k_segments")),
    "wide mlp": ("gelu", "epilogue.residual", "Norm"),
    "back-to-back norm": ("norm", "BackToBack"),
    **dict.fromkeys(("back-to-back mlp", "back-to-back linear"), ("BackToBack",)),
    "gated mlp": ("gated", "extra_k_segments"),
    "few gated rows": ("b_up",),
    "loss in place": ("CrossEntropy",),
}
SHARD_COUNT = 4  # each search space is split, so that parallel workers can share one problem
_MAX_STRATEGY_COUNT = 3


def _check_every_configuration(case, tensors, shard, monkeypatch, key_words=("",)):
    """Check `case` under each fusion strategy, with the configurations of index `shard` modulo SHARD_COUNT.

    Only tasks whose tuning key contains one of `key_words` are varied. Return each launch with its device.
    """
    grads = make_grad_outputs(case.reference, tensors)
    expected, exact = evaluate(case.reference, tensors, grads), evaluate(case.reference, to_float64(tensors), grads)
    rank_configs = Task.rank_configs
    strategy_counts, config_counts = {}, {}  # by tuning key
    checked_choices, launches = set(), []

    def rank_selected_first(task, device):
        configs, key = rank_configs(task, device), task.get_tuning_key()
        if isinstance(task, CompositeTask):
            strategy_counts[key], index = len(configs), strategy_index
        else:
            configs = configs if any(word in key for word in key_words) else configs[:1]
            config_counts[key], index = len(configs), config_index
        return configs[index:] + configs[:index]  # unchanged if `index` is out of range

    monkeypatch.setattr(cache, "load_builtin_tables", dict)  # a table entry would override the ranking
    monkeypatch.setattr(Task, "rank_configs", rank_selected_first)
    monkeypatch.setattr(CompositeTask, "estimate_time", lambda task, device, config: 0)
    monkeypatch.setattr(sm90, "_MIN_FLOPS", 0)
    for strategy_index in range(_MAX_STRATEGY_COUNT):
        for config_index in itertools.count(shard, SHARD_COUNT):
            with records.record_calls() as calls:
                actual = evaluate(case.function, tensors, grads)
            choices = [(choice.task.get_tuning_key(), choice.config) for call in calls for choice in call.plan.choices]
            launches += [(launch, call.plan.device) for call in calls for launch in call.plan.launches]
            try:
                assert_within_contract(actual, expected, exact)
            except AssertionError as error:
                raise AssertionError(f"{error}, with {[config for _, config in choices]}") from None
            new_keys = [key for key, config in choices if (key, config) not in checked_choices]
            checked_choices.update(choices)
            if all(config_index + SHARD_COUNT >= config_counts.get(key, 0) for key in new_keys):
                break
        if all(strategy_index + 1 >= count for count in strategy_counts.values()):
            break
    unmatched_words = [word for word in key_words if not any(word in key for key in config_counts)]
    assert not unmatched_words, f"{unmatched_words} match none of the tuning keys {list(config_counts)}"
    return launches


def _query_blocks_per_sm(kernel, thread_count):
    """Return the occupancy that the CUDA driver reports."""
    block_count = ctypes.c_int()
    status = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor(
        ctypes.byref(block_count),
        ctypes.c_void_p(kernel.function),
        thread_count,
        ctypes.c_size_t(kernel.metadata.shared),
    )
    assert status == 0
    return block_count.value


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_configuration_and_its_occupancy(problem, shard, monkeypatch, guarded_buffers, request):
    name, sizes = PROBLEMS[problem]
    if problem == "wide norm":
        request.getfixturevalue("wide_norm_strips")
    case = _TRANSPOSED if name == "transposed" else CASES_BY_NAME[name]
    tensors = case.make_inputs(torch.bfloat16, **sizes)
    launches = _check_every_configuration(case, tensors, shard, monkeypatch, VARIED.get(problem, ("",)))
    for launch, device in launches if DEVICE == "cuda" else ():
        kernel = compiler.compile_launch(launch, device)
        usage = compiler.get_resource_usage(kernel)
        occupancy = compute_occupancy(device, usage.registers, usage.warps, usage.shared)
        assert occupancy.blocks_per_sm == _query_blocks_per_sm(kernel, usage.warps * 32)


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_every_float32_gemm_configuration(shard, monkeypatch):
    case = CASES_BY_NAME["linear"]
    tensors = case.make_inputs(b=1, **({"m": 136, "k": 520, "n": 136} if _ON_GPU else {"m": 40, "k": 264, "n": 40}))
    _check_every_configuration(case, tensors, shard, monkeypatch)


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
@pytest.mark.parametrize("name", ["layer_norm_linear", "gated_mlp"])
def test_every_gemv_configuration(name, shard, monkeypatch, guarded_buffers):
    case, get_candidates = CASES_BY_NAME[name], GemmTask.get_candidates

    def prefer_gemv_candidates(task, device):
        return list(gemv.get_candidates(task, device)) or get_candidates(task, device)

    monkeypatch.setattr(GemmTask, "get_candidates", prefer_gemv_candidates)
    launches = _check_every_configuration(
        case, case.make_inputs(b=1, m=5, k=1028, n=22), shard, monkeypatch, ("row b=float32:column",)
    )
    assert any(launch.choice and isinstance(launch.choice.config, gemv.GemvConfig) for launch, _ in launches)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES_BY_NAME.items() if {"nk", "kn", "hkn"} & set(case.shapes.split())]
)
def test_float32_cublas_configuration_is_accurate(name, monkeypatch):
    monkeypatch.setattr(cublas.CublasConfig, "estimate_time", lambda *arguments: 0)
    monkeypatch.setattr(fused_mlp.FusedMlpForward, "get_strategies", lambda task: {"unfused": task.plan_unfused})
    case = CASES_BY_NAME[name]
    tensors = case.make_inputs(n=57)
    assert "cublas" in list_kernel_names(case.function, *tensors)
    assert_accurate(case.function, case.reference, tensors)
    assert "cublas" in str(tw.explain(case.function, *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["TILEWELD_SHARED_LIMIT=99KB", "TILEWELD_SHARED_LIMIT=64KB", "TILEWELD_PORTABLE=1"])
@pytest.mark.parametrize("name", CASES_BY_NAME)
def test_shared_memory_limit_and_portable_setting_are_respected(name, setting, monkeypatch):
    monkeypatch.setenv(*setting.split("="))
    case = CASES_BY_NAME[name]
    for sizes in ({"m": 2048, "k": 2048, "n": 1024}, {"m": 4096, "k": 128, "n": 512}, {"m": 4, "k": 4096, "n": 1024}):
        tensors = case.make_inputs(torch.bfloat16, b=1, h=1, **sizes)
        tensors = [tensor[..., :128, :] if "causal" in name else tensor for tensor in tensors]
        grads = make_grad_outputs(case.reference, tensors)
        with records.record_calls() as calls:
            actual = evaluate(case.function, tensors, grads)
        assert_within_contract(
            actual, evaluate(case.reference, tensors, grads), evaluate(case.reference, to_float64(tensors), grads)
        )
        for call in calls:
            for launch in call.plan.launches:
                kernel = compiler.compile_launch(launch, call.plan.device)
                assert kernel.metadata.shared <= {"99KB": 101376, "64KB": 65536}.get(setting[-4:], 2**20)
                assert not (launch.kernel.is_gluon() and "PORTABLE" in setting)
