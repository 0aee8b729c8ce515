"""Operator results as Markdown tables."""

from collections.abc import Iterable

from bench import report
from bench.targets import (
    BASELINES,
    BEST_OF_THREE,
    EXTRA_BASELINES,
    Result,
    check_targets,
    get_speedup,
    uses_only_tileweld_kernels,
    was_timed,
)

_COLUMN_BASELINES, _NOTE_BASELINES = BASELINES[:4], (*BASELINES[4:], *EXTRA_BASELINES)
_COLUMNS = ["Case", "Pass", "Tileweld", *_COLUMN_BASELINES, "Speedup over best", "Measured (target)", "Peak MiB"]
LEGEND = [
    "Times are in microseconds, and in bfloat16 unless the case names a dtype. Peak MiB is the extra peak memory of",
    'Tileweld / torch.compile, or of eager where torch.compile did not run. "Best" is the fastest baseline, and',
    f'"{BEST_OF_THREE}" the fastest of eager, torch.compile and Liger. CCE is cut-cross-entropy.',
]


def _format_speedup(result: Result) -> str:
    if not uses_only_tileweld_kernels(result):
        return f"{'partly ' * result['executed_by'].startswith('partly')}executed by PyTorch"
    speedup = was_timed(result) and get_speedup(result, "best")
    return f"{speedup:.2f}×" if speedup else ""


def format_result(result: Result) -> str:
    peaks = result["extra_peak_mib"]
    note_names = [name for name in _NOTE_BASELINES if name in result["microseconds"] or name in result["errors"]]
    notes = [*check_targets(result), *map("{}: {}".format, note_names, report.format_times(result, note_names))]
    notes += [f"{name} synchronizes with the host" for name in result.get("uncaptured", ())]
    memory_names = ("tileweld", "compile" if "compile" in peaks else "eager")
    memory = " / ".join(f"{peaks[name]:.0f}" for name in memory_names if name in peaks)
    times = report.format_times(result, ("tileweld", *_COLUMN_BASELINES))
    return report.format_row([*report.get_key(result), *times, _format_speedup(result), "; ".join(notes), memory])


def format_results(results: Iterable[Result]) -> list[str]:
    return report.format_table(_COLUMNS, map(format_result, results))
