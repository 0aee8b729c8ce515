"""Times one step of whole models: patched, eager, compiled and with Liger."""

import argparse
import functools

from bench import command, report
from bench.models.cases import get_all_workloads
from bench.models.first_step import FirstStepJob
from bench.models.measure import ModelJob
from bench.models.variable_length import VariableLengthJob
from bench.models.workload import COMPILED, FIRST_STEP, GENERATE, ModelWorkload
from bench.targets import (
    PER_LAYER,
    Result,
    check_targets,
    get_best_baseline,
    get_speedup,
    uses_only_tileweld_kernels,
    was_timed,
)

_IMPLEMENTATIONS = ("tileweld", "eager", "compile", PER_LAYER, "Liger")
_COLUMNS = [
    "Case",
    "Pass",
    "Tileweld",
    *_IMPLEMENTATIONS[1:],
    "Speedup over best",
    "Measured (target)",
    "Extra peak MiB, in column order",
]
_LEGEND = [
    "Wall time in milliseconds, in bfloat16. Sizes are batch size × tokens, generated tokens or image size.",
    '"No logits" is `patch(model, keep_logits=False)`. "Compile" is torch.compile on the whole model or, for',
    '`generate`, with a static cache. "Per-layer" is torch.compile on each layer, and on the head with its loss.',
]


def _get_job_class(workload: ModelWorkload) -> type[ModelJob]:
    if workload.variant == FIRST_STEP:
        return FirstStepJob
    return VariableLengthJob if workload.min_length else ModelJob


def _make_all_jobs(arguments: argparse.Namespace) -> list[ModelJob]:
    return [_get_job_class(workload)(workload, command.get_options(arguments)) for workload in get_all_workloads()]


def _make_selected_jobs(arguments: argparse.Namespace, is_generate: bool) -> list[ModelJob]:
    skipped_variants = () if "compile" in arguments.baselines else (COMPILED, FIRST_STEP)
    jobs = (job for job in _make_all_jobs(arguments) if job.workload.variant not in skipped_variants)
    return command.filter_jobs((job for job in jobs if (job.workload.pass_name == GENERATE) == is_generate), arguments)


def _format_result(result: Result) -> str:
    peaks, notes = result["extra_peak_mib"], check_targets(result)
    if not uses_only_tileweld_kernels(result):
        launches = result["launches"]
        notes.append(f"PyTorch executed {launches['PyTorch']} of Tileweld's {sum(launches.values())} launches")
    memory = " / ".join(f"{peaks[name]:.0f}" if name in peaks else "–" for name in _IMPLEMENTATIONS)
    best_name = was_timed(result) and get_best_baseline(result)
    speedup = f"{get_speedup(result, 'best'):.2f}× {best_name}" if best_name else ""
    times = report.format_times(result, _IMPLEMENTATIONS, unit_us=1e3, decimals=2)
    return report.format_row([*report.get_key(result), *times, speedup, "; ".join(notes), memory])


def _format_body(results: list[Result]) -> list[str]:
    return [*_LEGEND, "", *report.format_table(_COLUMNS, map(_format_result, results))]


PAGE = report.PageTemplate("Models", "python -m bench.models", _format_body)


def main() -> int:
    arguments = command.parse_arguments(command.make_parser(PAGE.command, __doc__))
    environment = report.get_environment("transformers", "timm", "peft")
    store = report.ResultStore(arguments.out or report.get_default_stem("-models"), environment, PAGE)
    save_result = functools.partial(store.save_result, key_order=command.get_result_keys(_make_all_jobs(arguments)))
    # A job keeps its weights until it is measured, and those of both groups do not fit in GPU memory together.
    groups = [functools.partial(_make_selected_jobs, arguments, is_generate) for is_generate in (False, True)]
    return max(
        command.run_benchmark(make_jobs, arguments, save_result, _format_result, idle_gib=2.5, compile_threads=4)
        for make_jobs in [group for group in groups if group()] or groups  # an empty selection is an error
    )
