"""`python -m bench`, and the checks, tables and worker processes that all benchmarks share."""

import functools
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench import operators, report, run, tables, timing, workers
from bench.cases import get_all_cases
from bench.comparison import Options, make_empty_result, record_launches
from bench.measure import OperatorJob, make_operator_jobs
from bench.targets import BEST_OF_THREE, check_target, was_timed
from tests.bench.helpers import OPTIONS, make_result, run_job
from tileweld.dispatch import records
from tileweld.planning.plan import Launch, TorchCall

pytestmark = pytest.mark.cpu


def test_cases_have_unique_keys_and_valid_inputs():
    jobs = make_operator_jobs(get_all_cases(), OPTIONS)
    assert len({report.get_key(job.make_empty_results()[0]) for job in jobs}) == len(jobs)
    for case in get_all_cases():
        case.eager(*case.make_inputs("meta", False))


def test_stored_results_match_current_cases():
    known_keys = {report.get_key(job.make_empty_results()[0]) for job in make_operator_jobs(get_all_cases(), OPTIONS)}
    assert {
        report.get_key(result) for result in report.read_json(report.RESULTS_DIRECTORY / "h100-80gb-hbm3.json").results
    } <= known_keys


@pytest.mark.parametrize(
    ("metric", "target", "is_met"),
    [
        ("best", 1, False),
        (BEST_OF_THREE, 1.2, True),
        ("Liger", 1.7, False),
        ("CCE", 1, None),
        ("extra µs", 5, True),
        ("peak bandwidth", 0.85, True),
        ("peak bandwidth", 0.95, False),
        ("MiB", 49, False),
        ("memory of compile", 1, False),
        ("memory of Liger", 1, True),
    ],
)
def test_check_target_compares_each_metric(metric, target, is_met):
    assert check_target(make_result(), metric, target).is_met is is_met
    assert ("missed" in tables.format_result(make_result(targets={metric: target}))) == (is_met is False)


def test_check_target_does_not_round_a_miss_to_the_target():
    result = make_result(microseconds={"tileweld": 1000, "QuACK": 898})
    assert check_target(result, "QuACK", 0.9) == ("0.898× QuACK (0.9)", False)
    assert check_target(result, "QuACK", 0.85) == ("0.90× QuACK (0.85)", True)
    result = make_result(
        microseconds={"tileweld": 15.04, "eager": 10}, extra_peak_mib={"tileweld": 100.3, "eager": 100.1}
    )
    assert check_target(result, "extra µs", 5) == ("+5.04 µs on eager (at most +5)", False)
    assert check_target(result, "MiB", 100) == ("100.3 MiB (at most 100)", False)
    assert check_target(result, "memory of eager", 1) == ("100.3 MiB (eager: 100.1)", False)
    result = make_result(microseconds={"tileweld": 1}, min_bytes=846e3, peak_gb_s=1000)
    assert check_target(result, "peak bandwidth", 0.85) == ("84.6% of peak bandwidth (85%)", False)


def test_comparison_drops_failing_incorrect_slow_or_missing_baselines(no_gpu):
    extra_baselines = {
        "compile": lambda x: time.sleep(30),
        "Liger": lambda x: x * 2,
        "QuACK": lambda x: __import__("no_such_baseline"),
        "CCE": lambda x: 1 / 0,
    }
    case = replace(
        operators.make_gelu_case(4, 8),
        extra_baselines=extra_baselines,
        has_compile_baseline=False,
        forward_targets={"best": 1},
    )
    (result,) = run_job(OperatorJob(case, False, Options(compile_timeout=0.2, device="cpu")))
    assert list(result["microseconds"]) == ["tileweld", "eager"]
    assert {name: message.split(":")[0] for name, message in result["errors"].items()} == {
        "compile": "CompileTimeout",
        "Liger": "ArithmeticError",
        "CCE": "ZeroDivisionError",
    }
    assert "2.00× best without QuACK" in tables.format_result(result)


def test_comparison_raises_if_tileweld_is_incorrect(no_gpu):
    with pytest.raises(ArithmeticError, match=r"tileweld.* has relative error"):
        run_job(OperatorJob(replace(operators.make_gelu_case(4, 8), tileweld=torch.relu), True, OPTIONS))


def test_baselines_may_overwrite_inputs_or_pack_weights(no_gpu, monkeypatch):
    def run_quack_mlp(x, gate_up, down, *_, **__):
        return (torch.nn.functional.silu(x @ gate_up[::2].T) * (x @ gate_up[1::2].T)) @ down.T

    def run_and_overwrite_input(x, *weights):
        out = case.eager(x.clone(), *weights)
        x.data.zero_()
        return out

    monkeypatch.setattr("bench.baselines._import_symbol", lambda path: run_quack_mlp)
    case = replace(operators.make_gated_mlp_case(4, 8, 16), dtype=torch.float32, has_compile_baseline=False)
    case.extra_baselines["Liger"] = run_and_overwrite_input
    (result,) = run_job(OperatorJob(case, True, Options(device="cpu")))
    assert list(result["microseconds"]) == ["tileweld", "eager", "Liger", "QuACK"]


def test_table_shows_no_speedup_if_pytorch_executed_the_call(no_gpu):
    (fallback,) = run_job(OperatorJob(replace(operators.make_gelu_case(4, 8), dtype=torch.float64), False, OPTIONS))
    assert "| executed by PyTorch |" in tables.format_result(fallback)
    for names, executed_by in ((["cublas"], "PyTorch"), (["norm", "cublas"], "partly PyTorch"), (["norm"], "tileweld")):
        kernels = [(TorchCall if name == "cublas" else SimpleNamespace)(fn=None) for name in names]
        launches = [Launch(kernel, (1, 1, 1), (), {}, None) for kernel in kernels]
        with record_launches() as launch_fields:
            records.record_call(records.KernelCall("linear", SimpleNamespace(launches=launches, choices=[]), 0))
        assert launch_fields["executed_by"] == executed_by
        assert ("0.90×" in tables.format_result(make_result(**launch_fields))) == (executed_by == "tileweld")


def test_operator_job_reports_time_per_call_and_captures_no_host_sync(no_gpu, monkeypatch):
    graphs = []
    monkeypatch.setattr(timing, "make_input_sets", lambda make: [make() for _ in range(4)])
    monkeypatch.setattr(timing, "truncate_to_sample", lambda calls: calls[:2])
    monkeypatch.setattr(timing, "has_host_sync", lambda call: call.func is torch.nn.functional.gelu)
    monkeypatch.setattr(timing, "capture_graph", lambda run: graphs.append(run) or run)
    (result,) = run_job(OperatorJob(operators.make_gelu_case(4, 8), False, OPTIONS))
    assert (result["microseconds"], len(graphs)) == ({"tileweld": 1 / 4, "eager": 2 / 2}, 1)
    assert "eager synchronizes with the host" in tables.format_result(result)


def test_partial_run_merges_with_previous_results(run_command, monkeypatch, tmp_path, capsys):
    cases = [
        operators.make_gelu_case(4, 8),
        replace(operators.make_linear_cross_entropy_case(4, 8, 9), has_baselines=False, forward_targets=None),
    ]
    monkeypatch.setattr(run, "get_all_cases", lambda _: cases)
    run_command(run.main, "entropy")
    results, page = run_command(run.main, "gelu 4x8")
    assert [(result["operator"], result["sizes"]["M"], result["dtype"]) for result in results] == [
        *[("GELU", 4, "bfloat16")] * 2,
        ("linear+cross-entropy", 4, "bfloat16"),
    ]
    assert "| GELU 4×8 | forward | 1.0 | 2.0 |" in page
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Another")
    assert len(run_command(run.main, "entropy", "--profile")[0]) == 1
    assert "device busy" in capsys.readouterr().out
    assert report.read_json(tmp_path / "out.previous.json").results == results


class FakeJob:
    def __init__(self, name, lock_directory):
        self.name, self.lock_path = name, lock_directory / "lock"

    def make_empty_results(self):
        return [make_empty_result(self.name, "forward", {})]

    def warm_up(self, reserve_memory):
        reserve_memory(1000)
        if self.name == "crashes":
            os._exit(1)
        self.lock_path.touch(exist_ok=False)
        time.sleep(0.2)
        self.lock_path.unlink()

    def measure(self):
        return [self.make_empty_results()[0] | {"microseconds": {"tileweld": 1 / (self.name != "fails")}}]


def make_fake_jobs(lock_directory):
    return [FakeJob(name, lock_directory) for name in ("crashes", "first", "second", "fails", "last")]


def test_run_jobs_limits_memory_and_continues_after_errors_and_crashes(forked_processes, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (20 << 30, 20 << 30))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    results = list(workers.run_jobs(functools.partial(make_fake_jobs, tmp_path), 3))
    assert [result["case"] for result in results if was_timed(result)] == ["first", "second", "last"]
    assert "**failed:** ZeroDivisionError" in tables.format_result(results[2])
