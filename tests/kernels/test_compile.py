"""Runs compile_for.py in a subprocess, since interpreted and compiled kernels cannot share a process."""

import os
import subprocess
import sys

import pytest

PORTABLE_KERNELS = {
    "class_weight_statistics_kernel",
    "clear_partials_kernel",
    "column_sums_kernel",
    "copy_integers_kernel",
    "cross_entropy_kernel",
    "decode_attention_kernel",
    "gemm_kernel",
    "merge_attention_splits_kernel",
    "norm_backward_kernel",
    "norm_forward_kernel",
    "norm_row_sums_kernel",
    "partial_statistics_kernel",
    "pointwise_kernel",
    "reduce_loss_kernel",
    "rope_kernel",
    "softmax_multi_cta_kernel",
    "softmax_single_pass_kernel",
    "softmax_two_pass_kernel",
    "sum_loss_blocks_kernel",
}
KERNELS_BY_ARCH = {
    "sm_90": {"gemm_sm90_kernel", "back_to_back_sm90_kernel"},
    "sm_80": {"back_to_back_forward_kernel", "back_to_back_backward_kernel"},
}


@pytest.mark.cpu
@pytest.mark.compile_matrix
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_default_configurations_compile_and_fit(arch, pytestconfig):
    command = [sys.executable, "-m", "tests.compile_for", arch]
    process = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-6000:]
    assert set(process.stdout.split()) >= PORTABLE_KERNELS | KERNELS_BY_ARCH.get(arch, set())
