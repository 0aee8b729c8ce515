"""The figures of the notebooks and the README. `python -m bench.plots` regenerates them."""

from bench.plots.bars import plot_generation, plot_models, plot_time_and_memory
from bench.plots.data import load_report
from bench.plots.operators import plot_launch_overhead, plot_roofline, plot_speedups, plot_throughput
from bench.plots.tuning import plot_block_sizes, plot_fusion_strategies, plot_occupancy

__all__ = [
    "load_report",
    "plot_block_sizes",
    "plot_fusion_strategies",
    "plot_generation",
    "plot_launch_overhead",
    "plot_models",
    "plot_occupancy",
    "plot_roofline",
    "plot_speedups",
    "plot_throughput",
    "plot_time_and_memory",
]
