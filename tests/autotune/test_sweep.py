"""The autotuner on real kernels."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.checks import assert_accurate, assert_identical, evaluate, make_grad_outputs
from tileweld.autotune import cache, search
from tileweld.compat import triton_version


@pytest.fixture
def quick_autotuning(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", "quick")
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "load_builtin_tables", dict)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "k"), [("layer_norm", 256), ("mlp", 64), ("matmul", 1024)])
def test_sweep_preserves_inputs_and_random_state(quick_autotuning, name, k):
    case = CASES_BY_NAME[name]
    tensors = case.make_inputs(torch.bfloat16, b=1, m=1024, k=k, n=1024)
    grads = make_grad_outputs(case.reference, tensors)
    expected = [*(tensor.clone() for tensor in tensors), torch.get_rng_state(), torch.cuda.get_rng_state()]
    with tw.tune("quick") as tuning:
        evaluate(case.function, tensors, grads)
    assert_identical([*tensors, torch.get_rng_state(), torch.cuda.get_rng_state()], expected)
    assert all(record["microseconds"] or record["error"] for record in tuning.records())
    assert len(cache.get_user_cache().entries) == len(tuning.sweeps) > 1
    assert_accurate(case.function, case.reference, tensors, grads)


@pytest.mark.gpu
def test_gluon_kernel_is_validated_on_unvalidated_triton(monkeypatch):
    monkeypatch.setattr(triton_version, "VALIDATED_TRITON_VERSIONS", ())
    monkeypatch.setattr(search, "_usability", {})
    a, b = torch.randn(2, 4096, 4096, device=DEVICE, dtype=torch.bfloat16)
    assert tw.explain(tw.matmul, a, b).calls[0].kernels[0].name == "gemm_sm90_kernel"
    assert list(search._usability.values()) == [True, True]  # the Gluon kernel and its portable baseline


@pytest.mark.gpu
def test_new_process_with_warm_caches_neither_sweeps_nor_compiles(quick_autotuning, tmp_path):
    tune = ["tune", "--quick", "softmax", "77x136", "bias_gelu", "77x136", "--trials", tmp_path / "trials.json"]
    subprocess.run([sys.executable, "-m", "tileweld", *tune], check=True)
    assert {"config", "microseconds", "occupancy"} <= set(json.loads((tmp_path / "trials.json").read_text())[0])
    program = """
import torch, triton, tileweld as tw
from tileweld.cli.workloads import Workload
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
calls = tw.explain(Workload("bias_gelu", (77, 136), torch.bfloat16).run, "cuda", True).calls
assert hits and all(hits) and {kernel.source for call in calls for kernel in call.kernels} == {"cache"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_no_kernel_reads_a_global_constant():
    """Triton 3.6 counts those in a kernel's cache key only if a helper was hashed earlier, so caches would miss."""
    sources = [path.read_text(encoding="utf-8") for path in Path(tw.__file__).with_name("kernels").rglob("*.py")]
    assert sources
    assert not [
        line for source in sources for line in re.findall(r"^\w+.*= [gt]l\.constexpr\(.*", source, re.MULTILINE)
    ]
