import json

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.offline import make_offline_plans
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.profiling.explain import KernelReport, make_kernel_report


def test_explain_lists_kernels_and_fallbacks():
    x, weight = torch.randn(64, 32, device=DEVICE), torch.randn(16, 32, device=DEVICE, requires_grad=True)

    def run_step():
        (tw.linear(x, weight) + tw.linear(x, weight)).sum().backward()
        tw.gelu(x.double())

    explanation = tw.explain(run_step)
    forward, backward, fallback = explanation.calls
    assert (forward.name, forward.count, backward.name) == ("linear", 2, "linear backward")
    assert (forward.flops, forward.min_bytes) == (2 * 64 * 32 * 16, 4 * (64 * 32 + 16 * 32 + 64 * 16))
    assert "gelu: fallback to PyTorch, because input is torch.float64" in str(explanation)
    assert json.loads(json.dumps(explanation.as_data()))[2]["fallback"] == fallback.fallback
    kernel = forward.kernels[0]
    assert (kernel.name, kernel.source) == ("gemm_kernel", "cost model")
    if DEVICE == "cuda":
        assert min(kernel.registers, kernel.shared, kernel.occupancy, kernel.microseconds, kernel.roofline_share) > 0
        assert kernel.bound in ("compute", "bandwidth")
    assert "(from cost model)" in str(explanation)
    assert explanation.as_data()[0]["kernels"][0]["source"] == "cost model"


def test_explain_prints_no_configuration_for_column_sums():
    x, bias = torch.randn(4096, 64, device=DEVICE), torch.randn(64, device=DEVICE, requires_grad=True)
    explanation = tw.explain(lambda: tw.gelu(x, bias).sum().backward())
    _, column_sums = explanation.calls[1].kernels
    assert (column_sums.name, column_sums.config, column_sums.source) == ("column_sums_kernel", {}, "fixed")
    assert "(from" not in str(column_sums)


@pytest.mark.parametrize(
    ("name", "sizes", "auxiliary_count"),
    [
        ("mlp", {"b": 1, "m": 16384, "k": 768, "n": 3072}, 1),  # column sums, added by a GEMM
        ("mlp", {"b": 1, "m": 262144, "k": 128, "n": 512}, 1),  # column sums, added by a back-to-back GEMM
        ("softmax", {"b": 1, "m": 1024, "k": 131072}, 1),  # clearing the partial sums
        ("rms_norm", {"b": 1, "m": 1024, "k": 32768}, 2),  # row sums and column sums
    ],
)
def test_only_tuned_launches_report_a_configuration(name, sizes, auxiliary_count):
    plans = make_offline_plans(CASES_BY_NAME[name], ARCHITECTURES["sm_90"], **sizes)
    reports = [make_kernel_report(launch) for plan in plans for launch in plan.launches]
    auxiliary_names = {report.name for report in reports if "sums" in report.name or "clear" in report.name}
    assert len(auxiliary_names) == auxiliary_count
    for report in reports:
        expected = (False, "fixed") if report.name in auxiliary_names else (True, "cost model")
        assert (bool(report.config), report.source) == expected, report.name


@pytest.mark.parametrize(("program_count", "expected"), [(1, "1 program:"), (2, "2 programs:")])
def test_kernel_report_pluralizes_program_count(program_count, expected):
    assert f"kernel, {expected} num_warps=4 (from table)" in str(
        KernelReport("kernel", {"num_warps": 4}, "table", program_count)
    )
