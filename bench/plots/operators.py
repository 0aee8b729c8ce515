"""Figures of `python -m bench.sweep`: its scaling series and its random shapes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.plots import style
from bench.report import BenchReport
from bench.sweep.cases import SCALING_GROUP
from bench.sweep.summary import group_scaling_series
from bench.targets import Result, get_best_baseline, get_speedup, was_timed

type Series = list[Result]
type GetPoint = Callable[[Result, float, float], tuple[float, float]]  # from a result, bytes moved and microseconds
_ARROW_STYLE = {"arrowstyle": "->", "color": "#555555", "shrinkA": 4, "shrinkB": 4}


def _get_series_by_operator(
    report: BenchReport, pass_name: str = "forward", timer: str = "device"
) -> dict[str, Series]:
    """Operators without a GEMM come first."""
    selected = [series for key, series in group_scaling_series(report.results).items() if key[1:] == (pass_name, timer)]
    if not selected:
        raise ValueError(f"the report has no {pass_name} scaling series: run `python -m bench.sweep --scaling`")
    return {series[0]["operator"]: series for series in sorted(selected, key=lambda series: series[0]["flops"] > 0)}


def _format_title(result: Result) -> str:
    return f"{result['operator']}\n{'×'.join(['rows', *map(str, list(result['sizes'].values())[1:])])}"


def _get_row_counts(series: Series) -> list[int]:
    return [result["sizes"]["M"] for result in series]


def _get_tileweld_times(series: Series) -> list[float]:
    return [result["microseconds"]["tileweld"] for result in series]


def _draw_curves(axes: Axes, series: Series, get_y: Callable[[Result, float], float]) -> None:
    """Draw `get_y(result, microseconds)` against the row count, with one line per implementation."""
    for name in reversed(style.get_implementations(series)):
        timed, color = [result for result in series if name in result["microseconds"]], style.COLORS[name]
        values = [get_y(result, result["microseconds"][name]) for result in timed]
        face_colors = [style.get_face_color(result, color) if name == "tileweld" else color for result in timed]
        axes.plot(_get_row_counts(timed), values, color=color, linewidth=1.4)
        axes.scatter(_get_row_counts(timed), values, 18, face_colors, edgecolors=color, zorder=3)
    axes.set_title(_format_title(series[0]), fontsize=9)
    axes.set_xlabel("Rows")
    axes.tick_params(labelsize=8)
    style.set_log_scale(axes.xaxis)


def _get_throughput(result: Result, microseconds: float) -> float:
    """Return TFLOP/s for an operator with a GEMM, otherwise GB/s."""
    return result["flops"] / microseconds / 1e6 if result["flops"] else result["min_bytes"] / microseconds / 1e3


def plot_throughput(report: BenchReport, pass_name: str = "forward") -> Figure:
    """Every implementation's throughput counts the same work: the minimum memory traffic, or eager's GEMM FLOPs."""
    all_series = list(_get_series_by_operator(report, pass_name).values())
    title, grid_rows = f"Throughput by device time: {pass_name}, bfloat16", math.ceil(len(all_series) / 5)
    figure, all_axes = style.make_figure(report.environment, title, (13, 1 + 2.7 * grid_rows), grid_rows, 5)
    for axes, series in zip(all_axes, all_series, strict=False):
        _draw_curves(axes, series, _get_throughput)
        unit, peak_field = ("TFLOP/s", "peak_tflop_s") if series[0]["flops"] else ("GB/s", "peak_gb_s")
        axes.axhline(series[-1][peak_field], **style.LIMIT_STYLE)
        axes.set(ylabel=unit, ylim=(0, None))
    for axes in all_axes[len(all_series) :]:
        axes.remove()
    results = [result for series in all_series for result in series]
    limit_handle = style.make_legend_handle("peak bandwidth, or cuBLAS's burst rate", **style.LIMIT_STYLE)
    style.add_legend(figure, style.get_implementations(results), limit_handle, results=results)
    return figure


def plot_speedups(report: BenchReport) -> Figure:
    """Plot one point per random case, in the color of its best baseline."""
    results = [result for result in report.results if result["group"] != SCALING_GROUP and result["timer"] == "device"]
    results = list(filter(was_timed, results))
    if not results:
        raise ValueError("the report has no random-shape cases: run `python -m bench.sweep`")
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: get_speedup(result, "best")):
        groups[result["operator"]].append(result)
    slower_count = sum(get_speedup(result, "best") < 1 for result in results)
    title = f"{len(results)} random shapes, dtypes and layouts: a baseline is faster than Tileweld in {slower_count}"
    figure, (axes,) = style.make_figure(report.environment, title, (9, 1.8 + 0.24 * len(groups)), 1, 1)
    for y, group in enumerate(groups.values()):
        for result in group:
            color = style.COLORS[get_best_baseline(result)]
            face_color = style.get_face_color(result, color)
            axes.scatter(get_speedup(result, "best"), y, 32, face_color, edgecolors=color, zorder=3)
    style.set_log_scale(axes.xaxis, (1, 1.5, 2, 3, 5, 7), "×")
    axes.set_xlim(min(axes.get_xlim()[0], 0.66), max(axes.get_xlim()[1], 2.1))
    axes.axvline(1, **style.LIMIT_STYLE)
    axes.set_yticks(range(len(groups)), list(groups), fontsize=9)
    axes.set(xlabel="Speedup in device time over the best baseline (shown by color)", ylim=(len(groups), -1))
    best_baselines = {get_best_baseline(result) for result in results}
    style.add_legend(figure, [name for name in style.COLORS if name in best_baselines], results=results)
    return figure


def _draw_arrows(axes: Axes, results: Sequence[Result], get_point: GetPoint) -> None:
    """Draw an arrow from eager's point to Tileweld's for each result."""
    color = style.TILEWELD_COLOR
    for marker, result in zip("osD^vP*X", results, strict=False):
        start = get_point(result, result["eager_bytes"], result["microseconds"]["eager"])
        end = get_point(result, result["moved_bytes"] or result["eager_bytes"], result["microseconds"]["tileweld"])
        axes.annotate("", end, start, arrowprops=_ARROW_STYLE)
        axes.scatter(*start, 40, style.COLORS["eager"], marker=marker, zorder=3, label=result["case"])
        axes.scatter(*end, 40, style.get_face_color(result, color), marker=marker, edgecolors=color, zorder=3)
    for axis in (axes.xaxis, axes.yaxis):
        style.set_log_scale(axis, (1, 2, 3, 5, 7))


def plot_roofline(report: BenchReport, pass_name: str = "forward") -> Figure:
    """Plot the largest case of each scaling series, in eager PyTorch and in Tileweld."""
    results = [series[-1] for series in _get_series_by_operator(report, pass_name).values()]
    title = f"Before and after fusion: {pass_name}, bfloat16"
    figure, (memory_axes, gemm_axes) = style.make_figure(report.environment, title, (12, 5.2), 1, 2)
    gb_s, tflop_s = (max(result[field] for result in results) for field in ("peak_gb_s", "peak_tflop_s"))

    memory_results = [result for result in results if not result["flops"]]
    _draw_arrows(memory_axes, memory_results, lambda _, moved_bytes, time: (moved_bytes / 1e6, time))
    megabytes = np.array(memory_axes.get_xlim())
    memory_axes.plot(megabytes, 1e3 * megabytes / gb_s, **style.LIMIT_STYLE, label=f"minimum time, at {gb_s} GB/s")
    memory_axes.set(title="Without a GEMM: lower is better", xlabel="MB moved by all kernels", ylabel="Device time, µs")
    memory_axes.legend(fontsize=8, loc="upper left")

    _draw_arrows(
        gemm_axes,
        [result for result in results if result["flops"]],
        lambda result, moved_bytes, time: (result["flops"] / moved_bytes, _get_throughput(result, time)),
    )
    intensity = np.sort([*gemm_axes.get_xlim(), 1e3 * tflop_s / gb_s])
    roofline = np.minimum(intensity * gb_s / 1e3, tflop_s)
    gemm_axes.plot(intensity, roofline, **style.LIMIT_STYLE, label=f"roofline, {tflop_s:.0f} TFLOP/s")
    gemm_axes.set(title="With a GEMM: higher is better", xlabel="FLOP per byte moved", ylabel="TFLOP/s")
    gemm_axes.legend(fontsize=8, loc="lower right")
    style.add_legend(figure, ("eager", "tileweld"), results=results)
    return figure


def _interpolate_row_count(series: Series, microseconds: float) -> float | None:
    """Return the row count at which Tileweld takes `microseconds`, or None if that is outside the series."""
    times = np.maximum.accumulate(_get_tileweld_times(series))
    return np.interp(microseconds, times, _get_row_counts(series)) if times[0] < microseconds < times[-1] else None


def plot_launch_overhead(
    report: BenchReport, operators: Sequence[str] = ("bias+GELU", "LayerNorm", "linear", "MLP")
) -> Figure:
    """A call's wall time is the maximum of the host time, which is constant, and the device time, which grows."""
    wall_series, device_series = _get_series_by_operator(report, timer="wall"), _get_series_by_operator(report)
    title, size = "Wall time of a forward call, bfloat16", (3.2 * len(operators), 4.3)
    figure, all_axes = style.make_figure(report.environment, title, size, 1, len(operators), sharey=True)
    for axes, operator in zip(all_axes, operators, strict=True):
        if operator not in wall_series or operator not in device_series:
            continue
        series = device_series[operator]
        _draw_curves(axes, wall_series[operator], lambda _, time: time)
        axes.plot(_get_row_counts(series), _get_tileweld_times(series), ":", color=style.TILEWELD_COLOR)
        if crossover := _interpolate_row_count(series, min(_get_tileweld_times(wall_series[operator]))):
            axes.axvspan(_get_row_counts(series)[0], crossover, color=style.TILEWELD_COLOR, alpha=0.07, linewidth=0)
            text = f"launch-bound\nbelow about {float(f'{crossover:.2g}'):,.0f} rows"
            axes.text(0.07, 0.97, text, transform=axes.transAxes, va="top", fontsize=9)
        style.set_log_scale(axes.yaxis)
    all_axes[0].set_ylabel("µs per call")
    results = [result for operator in operators for result in wall_series.get(operator, ())]
    device_handle = style.make_legend_handle("Tileweld's device time", color=style.TILEWELD_COLOR, linestyle=":")
    style.add_legend(figure, style.get_implementations(results), device_handle, results=results)
    return figure
