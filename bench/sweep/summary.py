"""The targets of the random-shape benchmark, and the summary of its results."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from bench import report, tables
from bench.sweep.cases import SCALING_GROUP
from bench.targets import (
    Result,
    Targets,
    check_target,
    format_measurement,
    format_skipped,
    get_bandwidth_fraction,
    get_speedup,
    is_bandwidth_bound,
    uses_only_tileweld_kernels,
    was_timed,
)

_MEAN_SPEEDUP_TARGETS = {"eager": 1.5, "best": 1.2}
_BANDWIDTH_TARGET_MIN_BYTES = 64e6
_MAX_GROWTH = 11  # of time or memory, when M grows 10×
_ROUNDING_MIB = 0.05
_TARGET_LABELS = {  # by timer and metric
    ("device", "eager"): "Device time: speedup of at least 0.95× over eager",
    ("device", "best"): "Device time: speedup of at least 0.9× over the best baseline",
    ("wall", "extra µs"): "Wall time of forward: at most 5 µs more than eager",
    ("wall", "eager"): "Wall time with backward: at most 1.5× eager's",
    ("device", "peak bandwidth"): "Bandwidth-bound and over 64 MB: 85% of peak bandwidth",
}


def get_targets(result: Result) -> Targets:
    if result["timer"] == "wall":
        return {"extra µs": 5} if result["pass"] == "forward" else {"eager": 1 / 1.5}
    targets = {"eager": 0.95, "best": 0.9}
    if result["min_bytes"] > _BANDWIDTH_TARGET_MIN_BYTES and is_bandwidth_bound(result):
        targets["peak bandwidth"] = 0.85
    return targets


def group_scaling_series(results: list[Result]) -> dict[tuple[str, str, str], list[Result]]:
    """Return each series in order of M, keyed by operator, pass and timer."""
    groups = defaultdict(list)
    for result in results:
        if result["group"] == SCALING_GROUP and was_timed(result):
            groups[result["operator"], result["pass"], result["timer"]].append(result)
    return {key: sorted(series, key=lambda result: result["sizes"]["M"]) for key, series in groups.items()}


def _get_capped_speedup(result: Result, baseline: str) -> float:
    """The speedup is capped at 1 if PyTorch executed any part of the call."""
    speedup = get_speedup(result, baseline)
    return speedup if uses_only_tileweld_kernels(result) else min(speedup, 1.0)


def _get_score(result: Result, metric: str) -> float:
    """Return the metric, signed so that higher is better."""
    if metric == "extra µs":
        return result["microseconds"]["eager"] - result["microseconds"]["tileweld"]
    return get_bandwidth_fraction(result) if metric == "peak bandwidth" else get_speedup(result, metric)


def _format_target_row(label: str, measurement: str, is_met: bool) -> str:
    return report.format_row([label, measurement if is_met else f"**missed:** {measurement}"])


def _format_per_case_targets(results: list[Result]) -> Iterator[str]:
    for (timer, metric), label in _TARGET_LABELS.items():
        if selected := [result for result in results if result["timer"] == timer and metric in result["targets"]]:
            met_count = sum(check_target(result, metric, result["targets"][metric]).is_met for result in selected)
            worst = min(selected, key=functools.partial(_get_score, metric=metric))
            description = check_target(worst, metric, worst["targets"][metric]).description
            text = f"{met_count} of {len(selected)} cases; the worst is {description} in {_format_name(worst)}"
            yield _format_target_row(label, text, met_count == len(selected))


def _format_name(result: Result) -> str:
    return ", ".join(report.get_key(result))


def _format_mean_targets(results: list[Result]) -> Iterator[str]:
    sampled = [result for result in results if result["timer"] == "device" and result["group"] != SCALING_GROUP]
    if not sampled:
        return
    capped_count = sum(not uses_only_tileweld_kernels(result) for result in sampled)
    scope = f"{len(sampled)} cases of {sampled[0]['group']}; {capped_count} executed by PyTorch, capped at 1×"
    skipped = sorted({name for result in sampled for name in result.get("skipped", ())})
    for baseline, target in _MEAN_SPEEDUP_TARGETS.items():
        mean = statistics.geometric_mean(_get_capped_speedup(result, baseline) for result in sampled)
        baseline_label = f"the best baseline{format_skipped(skipped)}" if baseline == "best" else baseline
        text = f"{format_measurement(mean, target, 2, mean >= target)}× over {scope}"
        yield _format_target_row(f"Geometric mean speedup: {target}× over {baseline_label}", text, mean >= target)


def _format_scaling_targets(results: list[Result]) -> Iterator[str]:
    device_series = [series for (*_, timer), series in group_scaling_series(results).items() if timer == "device"]
    pairs = [pair for series in device_series for pair in pairwise(series)]
    pairs = [(small, large) for small, large in pairs if large["sizes"]["M"] == 10 * small["sizes"]["M"]]
    if not pairs:
        return
    for quantity, field, rounding in (("time", "microseconds", 0), ("memory", "extra_peak_mib", _ROUNDING_MIB)):
        ratios = [large[field]["tileweld"] / (small[field]["tileweld"] + rounding) for small, large in pairs]
        met_count, max_ratio = sum(ratio <= _MAX_GROWTH for ratio in ratios), max(ratios)
        is_met, (_, worst) = met_count == len(pairs), pairs[ratios.index(max_ratio)]
        ratio_text = format_measurement(max_ratio, _MAX_GROWTH, 1, is_met)
        text = f"{met_count} of {len(pairs)} steps; the worst is {ratio_text}× up to {_format_name(worst)}"
        yield _format_target_row(f"10× the rows: at most {_MAX_GROWTH}× the {quantity}", text, is_met)


def format_target_table(results: list[Result]) -> list[str]:
    timed = [result for result in results if was_timed(result)]
    failed_count = len(results) - len(timed)
    rows = [_format_target_row("Every case runs", f"{failed_count} failed", False)] if failed_count else []
    rows += [*_format_per_case_targets(timed), *_format_mean_targets(timed), *_format_scaling_targets(timed)]
    return report.format_table(["Target", "Measured"], rows)


def format_summary(results: list[Result], max_cases: int | None = None) -> list[str]:
    """Return the target table, the failed cases, and the `max_cases` worst cases of each timer (all by default)."""
    sections = {"Failed cases": [result for result in results if not was_timed(result)]}
    for timer, baseline in (("device", "best"), ("wall", "eager")):
        timed = [result for result in results if was_timed(result) and result["timer"] == timer]
        timed.sort(key=functools.partial(get_speedup, baseline=baseline))
        sections[f"{timer.capitalize()} time, worst first"] = timed[:max_cases]
    lines = ["", *format_target_table(results)]
    for title, section_results in sections.items():
        if section_results:
            lines += ["", f"## {title}", "", *tables.format_results(section_results)]
    return lines
