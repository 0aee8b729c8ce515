"""Metrics of a benchmark result, and checks of them against its performance targets."""

from typing import Any, NamedTuple

type Result = dict[str, Any]
# Maps a metric to its limit:
#   a baseline's name, "best", BEST_OF_THREE: minimum speedup over that baseline, or over the fastest of the group
#   "peak bandwidth": minimum fraction of it
#   "extra µs": maximum of Tileweld's time minus eager's
#   "MiB": maximum extra peak memory
#   "memory of <baseline>": maximum ratio of extra peak memory to that baseline's
type Targets = dict[str, float]

PER_LAYER = "per-layer"  # torch.compile on each layer of a model
REPEATED = "repeated length"  # Tileweld itself, on lengths that it has already run
BASELINES = ("eager", "compile", "Liger", "QuACK", "CCE", PER_LAYER)
EXTRA_BASELINES = ("op-by-op", "max-autotune")  # reported, but excluded from "best"
BEST_OF_THREE = "best of three"
_BASELINE_GROUPS = {"best": BASELINES, BEST_OF_THREE: BASELINES[:3]}


class TargetCheck(NamedTuple):
    description: str  # the measurement and its target
    is_met: bool | None  # None if the baseline did not run


def was_timed(result: Result) -> bool:
    return "tileweld" in result["microseconds"]


def uses_only_tileweld_kernels(result: Result) -> bool:
    return result["executed_by"] == "tileweld"


def get_best_baseline(result: Result, candidates: tuple[str, ...] = BASELINES) -> str | None:
    times = result["microseconds"]
    return min((name for name in candidates if name in times), key=times.get, default=None)


def get_speedup(result: Result, baseline: str) -> float | None:
    """Return Tileweld's speedup over a baseline or a group of them, or None if none ran."""
    name = get_best_baseline(result, _BASELINE_GROUPS.get(baseline, (baseline,)))
    return None if name is None else result["microseconds"][name] / result["microseconds"]["tileweld"]


def get_bandwidth_fraction(result: Result) -> float:
    return result["min_bytes"] / result["microseconds"]["tileweld"] / (1e3 * result["peak_gb_s"])


def is_bandwidth_bound(result: Result) -> bool:
    return result["min_bytes"] / (1e3 * result["peak_gb_s"]) > result["flops"] / (1e6 * result["peak_tflop_s"])


def format_measurement(value: float, target: float, decimals: int, is_met: bool) -> str:
    """Format `value`, with more than `decimals` digits if a miss would otherwise round to `target`."""
    while not is_met and value != target and round(value, decimals) == round(target, decimals):
        decimals += 1
    return f"{value:.{decimals}f}"


def format_skipped(names: list[str]) -> str:
    return f" without {', '.join(names)}" if names else ""


def check_target(result: Result, metric: str, target: float) -> TargetCheck:
    times, peaks = result["microseconds"], result["extra_peak_mib"]
    if metric == "extra µs":
        extra_us = times["tileweld"] - times["eager"]
        is_met = extra_us <= target
        text = "+" * (extra_us >= 0) + format_measurement(extra_us, target, 1, is_met)
        return TargetCheck(f"{text} µs on eager (at most {target:+g})", is_met)
    if metric == "peak bandwidth":
        fraction = get_bandwidth_fraction(result)
        is_met = fraction >= target
        text = format_measurement(100 * fraction, 100 * target, 0, is_met)
        return TargetCheck(f"{text}% of peak bandwidth ({target:.0%})", is_met)
    if metric == "MiB":
        is_met = peaks["tileweld"] <= target
        text = format_measurement(peaks["tileweld"], target, 0, is_met)
        return TargetCheck(f"{text} MiB (at most {target:.0f})", is_met)
    baseline = metric.removeprefix("memory of ")
    if (speedup := get_speedup(result, baseline)) is None:
        return TargetCheck(f"{baseline} did not run", None)
    if metric.startswith("memory of "):
        is_met = peaks["tileweld"] <= target * peaks[baseline]
        text = format_measurement(peaks["tileweld"], peaks[baseline], 0, is_met)
        baseline_text = format_measurement(peaks[baseline], peaks["tileweld"], 0, is_met)
        return TargetCheck(f"{text} MiB ({baseline}: {baseline_text})", is_met)
    skipped = [name for name in _BASELINE_GROUPS.get(baseline, ()) if name in result.get("skipped", ())]
    is_met = speedup >= target
    text = format_measurement(speedup, target, 2, is_met)
    return TargetCheck(f"{text}× {baseline}{format_skipped(skipped)} ({target:.3g})", is_met)


def check_targets(result: Result) -> list[str]:
    """Return a Markdown note for each target. Only those of misses and failures start in bold."""
    if not was_timed(result):
        return [f"**failed:** {result['errors']['tileweld']}"]
    checks = dict.fromkeys(check_target(result, metric, target) for metric, target in result["targets"].items())
    return [f"**missed:** {description}" if is_met is False else description for description, is_met in checks]
