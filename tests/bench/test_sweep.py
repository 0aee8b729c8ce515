"""`python -m bench.sweep`, the random-shape benchmark."""

from dataclasses import replace

import pytest
import torch

import tileweld as tw
from bench import operators
from bench.measure import OperatorJob
from bench.sweep import cases as sweep_cases
from bench.sweep import run as sweep
from bench.sweep import shapes, summary
from tests.bench.helpers import OPTIONS, make_result, run_job

pytestmark = pytest.mark.cpu
TINY_SHAPE = shapes.LayerShape(
    width=16, hidden_width=24, num_heads=2, num_kv_heads=1, head_dim=8, num_classes=11, length=3
)


@pytest.mark.parametrize("index", range(len(sweep_cases.CASE_FACTORIES)))
def test_case_factories_match_pytorch(no_gpu, index):
    case = replace(sweep_cases.CASE_FACTORIES[index](6, TINY_SHAPE), dtype=torch.float16, timers=("device", "wall"))
    for training, layout in ((False, "transposed"), (True, "sliced")):
        variant = replace(case, layout=layout, as_module=training and bool(case.module_factories))
        assert not variant.make_inputs("meta", False)[0].is_contiguous()
        results = run_job(OperatorJob(variant, training, OPTIONS))
        assert [result["case"].endswith("wall time") for result in results] == [False, True]
        assert all(
            result["executed_by"] == "tileweld" and result["eager_bytes"] and result["min_bytes"] for result in results
        )


def test_sample_is_deterministic_and_covers_every_module_dtype_layout_and_pass():
    cases = sweep_cases.sample_cases(0, 120)
    names = [case.get_name("device") for case in cases]
    assert [case.get_name("device") for case in sweep_cases.sample_cases(0, 40)] == names[:40]
    assert [case.get_name("device") for case in sweep_cases.sample_cases(1, 40)] != names[:40]
    assert {name.split()[0] for name in names if name.startswith("nn.")} == {f"nn.{name}" for name in tw.nn.__all__}
    assert len({(case.dtype, case.layout == "contiguous", case.forward_targets is None) for case in cases}) == 12
    for case in [*cases, *sweep_cases.get_scaling_cases()]:
        assert sum(tensor.nbytes for tensor in case.make_inputs("meta", False)) < 2e9


def test_command_runs_in_parts_and_resumes(run_command, monkeypatch, capsys):
    monkeypatch.setattr(shapes, "sample_shape", lambda rng: TINY_SHAPE)
    monkeypatch.setattr(sweep_cases, "_MAX_ROW_COUNT", 9)
    series = [
        replace(operators.make_gelu_case(m, 8), group=sweep_cases.SCALING_GROUP, training_targets=None) for m in (1, 10)
    ]
    monkeypatch.setattr(sweep_cases, "get_scaling_cases", lambda: series)
    assert len(run_command(sweep.main, "--scaling")[0]) == 2
    assert len(run_command(sweep.main, "--cases", "3", "--part", "2/3")[0]) == 4
    capsys.readouterr()
    results, page = run_command(sweep.main, "--cases", "3", "--resume")
    assert len(results) == 8
    assert results[2]["case"] not in capsys.readouterr().out.partition("| Target")[0]
    assert "2.00× over 3 cases of seed 0" in page
    assert "11× the time | 1 of 1 steps" in page
    assert {result["group"] for result in run_command(sweep.main, "--cases", "1", "--seed", "5")[0]} == {
        "scaling",
        "seed 5",
    }


def test_summary_sorts_worst_first_and_caps_fallback_speedups():
    metadata = {"timer": "device", "group": "seed 0"}
    results = [
        make_result(
            case="fallback", executed_by="partly PyTorch", microseconds={"tileweld": 100, "eager": 900}, **metadata
        ),
        make_result(case="slow", microseconds={"tileweld": 400, "eager": 100}, **metadata),
    ]
    page = "\n".join(summary.format_summary([result | {"targets": summary.get_targets(result)} for result in results]))
    assert "**missed:** 0.50× over 2 cases" in page
    assert "**missed:** 1 of 2 cases; the worst is 22% of peak bandwidth (85%) in slow" in page
    assert page.index("| slow |") < page.index("| fallback |")
