"""Cross-compiles and checks each kernel's default configurations: python -m tests.compile_for sm_90."""

import functools
import re
import sys
from unittest import mock

import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME, Case
from tests.offline import capture_call, make_offline_plans
from tileweld.autotune import search
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels.cross_entropy.task import SplitRowConfig
from tileweld.kernels.pointwise import PointwiseConfig, PointwiseTask
from tileweld.kernels.softmax import SoftmaxTask
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.runtime import compiler

LARGE = {"b": 1, "m": 16384, "k": 768, "n": 3072}
WORK = [
    ("bias_gelu", LARGE),
    ("softmax", {"b": 1, "m": 8192, "k": 8192}),
    ("softmax", {"b": 1, "m": 1024, "k": 131072}),
    ("log_softmax", {"b": 1, "m": 2, "k": 2**22}),
    ("causal_softmax", {"b": 64, "m": 1024, "k": 1024}),
    ("biased_softmax", {"b": 8, "h": 8, "m": 512, "k": 512}),
    ("layer_norm", LARGE),
    ("rms_norm", {"b": 1, "m": 1024, "k": 32768}),
    ("add_norm", {"b": 1, "m": 16384, "k": 4096}),
    ("matmul", {"m": 8192, "k": 8192, "n": 8192}),
    ("linear", {"b": 1, "m": 16, "k": 4096, "n": 12288}),
    ("linear", LARGE | {"dtype": torch.float32}),
    ("linear", {"b": 1, "m": 1000, "k": 1280, "n": 5120}),
    ("linear", {"b": 1, "m": 24, "k": 4096, "n": 4096, "dtype": torch.float32}),
    ("linear", {"b": 1, "m": 65536, "k": 384, "n": 96, "dtype": torch.float32}),
    ("linear", {"b": 1, "m": 6, "k": 768, "n": 3072, "dtype": torch.float32}),
    ("layer_norm_linear", {"b": 1, "m": 8, "k": 768, "n": 3072}),
    ("linears", {"b": 1, "m": 8192, "k": 2048, "n": 512}),
    ("mlp", LARGE),
    ("mlp", {"b": 1, "m": 262144, "k": 128, "n": 512}),
    ("mlp", {"b": 1, "m": 65536, "k": 256, "n": 1024}),
    ("gated_activation", {"b": 1, "m": 8192, "k": 8192}),
    ("gated_mlp", {"b": 1, "m": 8192, "k": 2048, "n": 8192}),
    ("gated_mlp", {"b": 1, "m": 1, "k": 2048, "n": 8192}),
    ("rope", {"b": 4, "h": 32, "m": 2048, "k": 64}),
    ("cross_entropy", {"m": 8192, "n": 128256}),
    ("chunked_cross_entropy", {"b": 1, "m": 16384, "k": 768, "n": 50304}),
    ("cross_entropy", {"m": 8, "n": 128256}),
    ("cross_entropy", {"m": 65536, "n": 64}),
    ("weighted", {"b": 4, "m": 256, "k": 768, "n": 8192}),
    ("layer_norm", {"b": 1, "m": 16, "k": 768}),
]
_CLASS_WEIGHTED_LOSS = Case(
    "weighted", "bmk nk mb# n", lambda x, w, y, c: tw.linear_cross_entropy(x, w, y.T, weight=c), None
)
_KERNELS_WITHOUT_TILE_LOADS = (
    "clear_partials_kernel",
    "sum_loss_blocks_kernel",
    "reduce_loss_kernel",
    "copy_integers_kernel",
)


def find_defects(kernel, launch):
    """Yield the performance defects of a kernel compiled for sm_90. All the problems in WORK are aligned."""
    ptx = kernel.asm["ptx"]
    if spilled_bytes := compiler.get_resource_usage(kernel).spilled_bytes:
        yield f"spills {spilled_bytes} bytes"
    if re.search(r"\.f64\b", ptx):
        yield "uses float64"
    vector_load_pattern = r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.cg\S* .*0x10|cp\.async\.bulk\.tensor"
    loads_tiles = kernel.name not in _KERNELS_WITHOUT_TILE_LOADS and any(
        view.numel() > 1 for view in launch.get_views()
    )
    merges_partials = kernel.name == "cross_entropy_kernel" and isinstance(launch.choice.config, SplitRowConfig)
    if loads_tiles and not merges_partials and not re.search(vector_load_pattern, ptx):
        yield "has no 16-byte or TMA load"


def find_gelu_backward_defects(device):
    """The built-in table runs GELU's backward with eight programs per SM. Any that do not fit need a second wave."""
    config = PointwiseConfig(2, 1024, 4, 8)
    for name in ("bias_gelu", "bias_gelu_tanh"):
        with mock.patch.object(PointwiseTask, "get_candidates", return_value=[config]):
            launch = make_offline_plans(CASES_BY_NAME[name], device, **LARGE)[-1].launches[0]
        kernel = compiler.compile_launch(launch, device)
        usage = compiler.get_resource_usage(kernel)
        yield from (f"{name} {defect}" for defect in find_defects(kernel, launch))
        if compute_occupancy(device, usage.registers, usage.warps, usage.shared).blocks_per_sm < config.programs_per_sm:
            yield f"{name} uses {usage.registers} registers in {config}"


def find_transposed_softmax_defects(device):
    """A transposed input and its contiguous output share one mask, which must allow vector accesses to both."""
    plan, input = Plan(device, search.select_by_cost_model), allocate_temporary((200, 4096), torch.bfloat16).T
    plan.add_task(SoftmaxTask(input, allocate_temporary(input.shape, input.dtype), causal=True))
    if re.search(r"(ld|st)\.global\S*\.b16", compiler.compile_launch(plan.launches[0], device).asm["ptx"]):
        yield "a transposed softmax has scalar loads or stores"


def list_decode_attention_launches(device):
    """Return the launches for heads like those of Llama-1B, Qwen3 and Gemma 3, and for float32."""

    def attend(q, k, cache, positions, cos, weight, has_options):
        norm = tw.Norm.rms(weight, weight_offset=1.0)
        options = {"q_norm": norm, "k_norm": norm, "starts": positions, "window": 4096, "softcap": 50.0}
        return tw.decode_attention(q, k, k, cache, cache, positions, cos=cos, sin=cos, **options if has_options else {})

    launches = []
    for dtype, head_dim, capacity, has_options in (
        (torch.bfloat16, 64, 128, False),
        (torch.bfloat16, 128, 16384, True),
        (torch.float16, 256, 16384, True),
        (torch.float32, 64, 1024, False),
    ):
        case = Case("decode", "bhk bnk bnmk b# bk k", functools.partial(attend, has_options=has_options), None)
        call = capture_call(case, dtype, h=32, n=8, m=capacity, k=head_dim)
        call.forward(plan := Plan(device, search.select_by_cost_model), call.allocate_outputs(False))
        launches += plan.launches
    return launches


def main(arch):
    device, cases = ARCHITECTURES[arch], CASES_BY_NAME | {"weighted": _CLASS_WEIGHTED_LOSS}
    launches = [
        launch
        for name, sizes in WORK
        for plan in make_offline_plans(cases[name], device, **sizes)
        for launch in plan.launches
    ]
    launches += list_decode_attention_launches(device)
    errors, kernel_names = [], set()
    if arch == "sm_90":
        errors += [*find_gelu_backward_defects(device), *find_transposed_softmax_defects(device)]
    for launch, future in zip(launches, compiler.compile_in_parallel(launches, device), strict=True):
        label = f"{launch.choice.task.get_tuning_key()} {launch.choice.config}" if launch.choice else "untuned"
        if error := future.exception():  # such as exceeding the shared memory limit
            errors.append(f"{label}: {error}")
            continue
        kernel = future.result()
        kernel_names.add(kernel.name)
        if arch == "sm_90":
            errors += [f"{kernel.name} {defect}: {label}" for defect in find_defects(kernel, launch)]
    print(*sorted(kernel_names))
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main(sys.argv[1])
