"""The style of all figures: one color per implementation, and a subtitle with the GPU and versions."""

import io
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from bench import report
from bench.targets import PER_LAYER, Result, uses_only_tileweld_kernels

COLORS = {  # the Okabe-Ito palette, which is safe for color-blind readers
    "tileweld": "#0072b2",
    "eager": "#8c8c8c",
    "compile": "#e69f00",
    PER_LAYER: "#8a5a00",  # a darker shade of compile's
    "Liger": "#009e73",
    "QuACK": "#cc79a7",
    "CCE": "#d55e00",
}
TILEWELD_COLOR = COLORS["tileweld"]
LIMIT_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
FALLBACK_LABEL = "fully or partly executed by PyTorch"
_LABELS = {
    "tileweld": "Tileweld",
    "eager": "PyTorch eager",
    "compile": "torch.compile",
    PER_LAYER: "torch.compile per layer",
    "CCE": "cut-cross-entropy",
}


class NotebookFigure(Figure):
    """Renders as a notebook cell's output without pyplot, so it needs no backend."""

    def _repr_png_(self) -> bytes:
        with io.BytesIO() as image:
            self.savefig(image, format="png")
            return image.getvalue()


def make_figure(
    environment: report.Environment, title: str, size: tuple[float, float], *grid: int, **subplot_options: Any
) -> tuple[NotebookFigure, list[Axes]]:
    figure = NotebookFigure(figsize=size, dpi=100, layout="constrained")
    all_axes = list(figure.subplots(*grid, squeeze=False, **subplot_options).flat)
    versions = {name: environment[name] for name in ("gpu", "torch", "triton") if name in environment}
    figure.suptitle(f"{title}\n{report.format_environment(versions)}", fontsize=11)
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
        axes.set_axisbelow(True)
    return figure, all_axes


def get_implementations(results: Iterable[Result]) -> list[str]:
    names = {name for result in results for name in result["microseconds"]}
    return [name for name in COLORS if name in names]


def get_face_color(result: Result, color: str) -> str:
    return color if uses_only_tileweld_kernels(result) else "white"


def make_legend_handle(label: str, **line_style: Any) -> Line2D:
    return Line2D([], [], label=label, **line_style)


def add_legend(figure: Figure, names: Iterable[str], *extra_handles: Any, results: Iterable[Result] = ()) -> None:
    """Add a legend of `names`, with an entry for unfilled markers if PyTorch executed any of `results`."""
    handles = [
        make_legend_handle(_LABELS.get(name, name), color=COLORS[name], marker="s", linestyle="") for name in names
    ]
    fallback_handle = make_legend_handle(
        FALLBACK_LABEL, color=TILEWELD_COLOR, marker="o", markerfacecolor="white", linestyle=""
    )
    handles += [*extra_handles, *([] if all(map(uses_only_tileweld_kernels, results)) else [fallback_handle])]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), columnspacing=1, frameon=False, fontsize=9
    )


def set_log_scale(axis: Axis, tick_multiples: tuple[float, ...] = (1,), unit: str = "") -> None:
    """Make `axis` logarithmic, with tick labels such as 200 and 10k, or 0.5× if `unit` is "×"."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_locator(LogLocator(subs=tick_multiples, numticks=20))
    axis.set_major_formatter(f"{{x:g}}{unit}" if unit else EngFormatter(sep=""))
    axis.set_minor_formatter(NullFormatter())


def format_duration(microseconds: float) -> str:
    for unit, unit_us in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 0.9995 * unit_us:
            return f"{microseconds / unit_us:.3g} {unit}"
    return f"{microseconds:.3g} µs"
