"""Bar charts of time, memory and tokens per second."""

import math
import re
import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.plots import style
from bench.report import BenchReport, Environment
from bench.targets import Result, get_speedup, uses_only_tileweld_kernels, was_timed

_MAX_MEMORY_PERCENT = 200
_LABEL_WIDTH = 34  # characters
_SLOWER_LABEL_STYLE = {"color": "#b2182b", "fontweight": "bold"}
_HATCHED_STYLE = {"hatch": "////", "edgecolor": "white", "linewidth": 0}


def _get_memory_bar(mib: float, eager_mib: float) -> tuple[float, str]:
    """Return the bar's length and label."""
    percent, text = 100 * mib / max(eager_mib, 0.1), f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.0f} MiB"
    return min(percent, _MAX_MEMORY_PERCENT), text + " (clipped)" * (percent > _MAX_MEMORY_PERCENT)


def _format_label(result: Result) -> str:
    name = re.sub("(?<!,) ", "\N{NO-BREAK SPACE}", result["case"])  # wraps only after commas
    name = textwrap.fill(name, _LABEL_WIDTH, break_long_words=False)
    return f"{name}\n{result['pass']}: {get_speedup(result, 'best'):.2f}× best"


def _plot_bars(environment: Environment, results: list[Result], title: str) -> Figure:
    results = [result for result in results if was_timed(result) and "eager" in result["microseconds"]]
    height = 1.8 + 0.15 * sum(len(style.get_implementations([result])) + 1 for result in results)
    figure, (speed_axes, memory_axes) = style.make_figure(environment, title, (10.5, height), 1, 2, sharey=True)
    y, ticks = 0, []
    for result in results:
        names, times, peaks = style.get_implementations([result]), result["microseconds"], result["extra_peak_mib"]
        ticks.append(y + (len(names) - 1) / 2)
        for name in names:
            speedup = times["eager"] / times[name]
            bar_style = _HATCHED_STYLE if name == "tileweld" and not uses_only_tileweld_kernels(result) else {}
            for axes, length, text in (
                (speed_axes, speedup, f"{speedup:.2f}×, " * (name != "eager") + style.format_duration(times[name])),
                (memory_axes, *_get_memory_bar(peaks[name], peaks["eager"])),
            ):
                bar = axes.barh(y, length, 0.85, color=style.COLORS[name], **bar_style)
                axes.bar_label(bar, [text], padding=3, fontsize=8)
            y += 1
        y += 1
    speed_axes.set_yticks(ticks, list(map(_format_label, results)), fontsize=9)
    for label, result in zip(speed_axes.get_yticklabels(), results, strict=True):
        if round(get_speedup(result, "best"), 2) < 1:
            label.set(**_SLOWER_LABEL_STYLE)
    speed_axes.set(ylim=(y - 1, -1), xlabel="Speedup over eager (longer is better)")
    memory_axes.set(xlabel="Extra peak memory, % of eager's")
    for axes in (speed_axes, memory_axes):
        axes.margins(x=0.35)
        axes.grid(False, axis="y")
        axes.tick_params(left=False)
    hatched = Patch(facecolor=style.TILEWELD_COLOR, label=style.FALLBACK_LABEL, **_HATCHED_STYLE)
    extra_handles = [] if all(map(uses_only_tileweld_kernels, results)) else [hatched]
    style.add_legend(figure, style.get_implementations(results), *extra_handles)
    return figure


def plot_time_and_memory(report: BenchReport, case_names: Sequence[str]) -> Figure:
    """Plot the named cases of `python -m bench`."""
    results = [result for result in report.results if result["case"] in case_names]
    return _plot_bars(report.environment, results, "Device time in bfloat16")


def plot_models(report: BenchReport) -> Figure:
    title = 'Wall time of one step after tileweld.patch(model), in bfloat16 ("no logits" is keep_logits=False)'
    return _plot_bars(report.environment, [result for result in report.results if result["headline"]], title)


def plot_generation(report: BenchReport) -> Figure:
    """Plot tokens per second for the `generate` cases. Each has its own scale."""
    results = [result for result in report.results if "new_tokens" in result and was_timed(result)]
    title = "New tokens per second of generate after a prompt of 128 tokens, in bfloat16 (batch size × new tokens)"
    figure, all_axes = style.make_figure(
        report.environment, title, (10.5, 1.2 + 0.6 * len(results)), math.ceil(len(results) / 2), 2
    )
    for axes in all_axes[len(results) :]:
        axes.set_visible(False)
    for axes, result in zip(all_axes, results, strict=False):
        names = style.get_implementations([result])
        rates = [1e6 * result["new_tokens"] / result["microseconds"][name] for name in names]
        bars = axes.barh(range(len(names)), rates, 0.85, color=[style.COLORS[name] for name in names])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        axes.set(yticks=[], xticks=[], xlim=(0, 1.15 * max(rates)))
        axes.set_title(result["case"], loc="left", fontsize=9)
        axes.spines["bottom"].set_visible(False)
        axes.invert_yaxis()
    style.add_legend(figure, style.get_implementations(results))
    return figure
