"""Figures of the autotuner's trials."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bench.plots import style
from bench.report import BenchReport
from bench.targets import Result

_CANDIDATE_COLOR = "#9ecae1"  # a lighter shade of Tileweld's color


def _get_time(trial: Result) -> float:
    return trial["microseconds"]


def _get_block_shape(trial: Result) -> tuple[int, int]:
    return trial["config"]["block_m"], trial["config"]["block_n"]


def _get_strategy(trial: Result) -> str:
    return trial["config"]["plan"]


def _get_valid_trials(report: BenchReport, workload: str) -> list[Result]:
    return [trial for trial in report.results if trial["workload"] == workload and trial["error"] is None]


def _get_kernel_trials(report: BenchReport, workload: str) -> list[Result]:
    """Return the trials of the workload's main task that have a block shape and an occupancy, so not cuBLAS's."""
    trials = _get_valid_trials(report, workload)
    trials = [trial for trial in trials if "block_m" in trial["config"] and trial.get("occupancy")]
    ((main_task, _),) = Counter(trial["task"] for trial in trials).most_common(1)
    return [trial for trial in trials if trial["task"] == main_task]


def plot_block_sizes(report: BenchReport, workload: str) -> Figure:
    """Each cell has the minimum time over the other configuration fields, such as `num_stages`."""
    slowest_first = sorted(_get_kernel_trials(report, workload), key=_get_time, reverse=True)
    cells = {(_get_block_shape(trial), trial["warps"]): _get_time(trial) for trial in slowest_first}
    blocks, warp_counts = (sorted(set(values)) for values in zip(*cells, strict=True))
    times = np.array([[cells.get((block, num_warps), np.nan) for block in blocks] for num_warps in warp_counts])
    title = f"{workload}, bfloat16: µs by block size and warps"
    size = max(3 + 0.75 * len(blocks), 7), 2 + 0.45 * len(warp_counts)
    figure, (axes,) = style.make_figure(report.environment, title, size, 1, 1)
    min_time, color_scale = np.nanmin(times), LogNorm(np.nanmin(times), 1.001 * np.nanmax(times))
    colorbar = figure.colorbar(axes.imshow(times, "Blues_r", color_scale, aspect="auto", origin="lower"), label="µs")
    colorbar.ax.yaxis.set_major_formatter("{x:g}")
    colorbar.ax.yaxis.set_minor_formatter("{x:g}")
    for (block, num_warps), time in cells.items():
        x, y = blocks.index(block), warp_counts.index(num_warps)
        color, weight = "white" if color_scale(time) < 0.45 else "black", "bold" if time == min_time else None
        axes.text(x, y, f"{time:.1f}", ha="center", va="center", fontsize=9, color=color, weight=weight)
    axes.set_xticks(range(len(blocks)), ["{}×{}".format(*block) for block in blocks], fontsize=9)
    axes.set_yticks(range(len(warp_counts)), list(map(str, warp_counts)))
    axes.set(xlabel="Block size: rows × columns per program (gray: not tried)", ylabel="Warps", facecolor="#dddddd")
    axes.grid(False)
    return figure


def plot_occupancy(report: BenchReport, workload: str) -> Figure:
    trials = _get_kernel_trials(report, workload)
    fastest = min(trials, key=_get_time)
    max_occupancy_trial = min(trials, key=lambda trial: (-trial["occupancy"], _get_time(trial)))
    slowdown = _get_time(max_occupancy_trial) / _get_time(fastest)
    title = f"{workload}, bfloat16: the fastest at maximum occupancy takes {slowdown:.2f}× the minimum time"
    figure, all_axes = style.make_figure(report.environment, title, (10, 4.3), 1, 2, sharey=True)
    for axes, field, scale, xlabel in (
        (all_axes[0], "occupancy", 100, "Occupancy, % of an SM's warp slots"),
        (all_axes[1], "shared", 1 / 1024, "Shared memory per program, KiB"),
    ):
        for group, label, marker_style in (
            (trials, "configuration", {"s": 24, "color": _CANDIDATE_COLOR}),
            ([fastest], "fastest", {"s": 170, "color": style.TILEWELD_COLOR, "marker": "*"}),
            ([max_occupancy_trial], "fastest at maximum occupancy", {"s": 120, "color": "none", "edgecolors": "black"}),
        ):
            x_values = [scale * trial[field] for trial in group]
            axes.scatter(x_values, list(map(_get_time, group)), label=label, **marker_style)
        axes.set_xlabel(xlabel)
    all_axes[0].set(ylabel="Device time, µs", ylim=(0, 1.1 * max(map(_get_time, trials))))
    style.add_legend(figure, (), *all_axes[0].get_legend_handles_labels()[0])
    return figure


def plot_fusion_strategies(report: BenchReport, workloads: Sequence[str]) -> Figure:
    """Plot the time of each strategy for a norm followed by a linear layer, and highlight the selected one."""
    size = 3.7 * len(workloads), 3.8
    figure, all_axes = style.make_figure(report.environment, "Fusion strategies, bfloat16", size, 1, len(workloads))
    for axes, workload in zip(all_axes, workloads, strict=True):
        trials = [trial for trial in _get_valid_trials(report, workload) if "plan" in trial["config"]]
        trials.sort(key=_get_strategy)
        labels = [
            f"{_get_strategy(trial)}\n{trial['launches']} launch{'es' * (trial['launches'] > 1)}" for trial in trials
        ]
        colors = [style.TILEWELD_COLOR if trial["chosen"] else _CANDIDATE_COLOR for trial in trials]
        axes.bar_label(axes.bar(labels, list(map(_get_time, trials)), 0.6, color=colors), fmt="%.1f")
        axes.set_title(workload, fontsize=9)
        axes.set_ylabel("Device time, µs")
        axes.margins(y=0.12)
        axes.grid(False, axis="x")
    handle = style.make_legend_handle("selected by the autotuner", color=style.TILEWELD_COLOR, marker="s", linestyle="")
    style.add_legend(figure, (), handle)
    return figure
