import subprocess

import pytest

nbformat = pytest.importorskip("nbformat")

from bench import plots, report  # noqa: E402
from bench.comparison import make_empty_result  # noqa: E402
from bench.plots import data, notebooks, overview  # noqa: E402
from bench.targets import PER_LAYER  # noqa: E402

pytestmark = pytest.mark.cpu
parametrize_notebooks = pytest.mark.parametrize("path", notebooks.NOTEBOOK_PATHS, ids=lambda path: path.stem)


@parametrize_notebooks
def test_notebook_runs_and_plots(path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # as a reader runs it
    plot_cells = [cell for cell in notebooks.execute_notebook(path).cells if "plots." in cell.source]
    assert plot_cells
    assert all("image/png" in cell.outputs[-1].data for cell in plot_cells)


@parametrize_notebooks
def test_notebook_loads_stored_results_by_default(path):
    code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    assert code.count("MEASURE = False") == 1
    assert code.count("plots.load_report(") == code.count("measure=MEASURE")


def test_load_report_with_measure_runs_the_benchmark(monkeypatch):
    def run_subprocess(command, **_):
        report.write_json(report.REPOSITORY_ROOT / command[-1], {"gpu": "local GPU"}, [{"command": command[2:-2]}])

    monkeypatch.setattr(subprocess, "run", run_subprocess)
    assert plots.load_report("operators", "MLP", measure=True) == (
        {"gpu": "local GPU"},
        [{"command": ["bench", "MLP"]}],
    )
    assert plots.load_report("sweep", "--scaling", measure=True).results == [{"command": ["bench.sweep", "--scaling"]}]


def test_load_report_with_measure_raises_without_a_gpu():
    with pytest.raises(RuntimeError, match="needs a GPU"):
        plots.load_report("trials", measure=True)


def test_models_plot_highlights_cases_where_a_baseline_is_faster():
    results = []
    for name, time in (("faster", 1), ("slower", 4)):
        times = {"tileweld": time, "eager": 9, PER_LAYER: 2}
        results.append(
            make_empty_result(name, "generate", {}, headline=True) | {"microseconds": times, "extra_peak_mib": times}
        )
    axes = plots.plot_models(report.BenchReport({}, results)).axes[0]
    assert len(axes.patches) == 6
    assert [(label.get_text(), label.get_fontweight()) for label in axes.get_yticklabels()] == [
        ("faster\ngenerate: 2.00× best", "normal"),
        ("slower\ngenerate: 0.50× best", "bold"),
    ]


def test_generation_plot_shows_tokens_per_second():
    result = make_empty_result("model", "generate", {}, new_tokens=64) | {
        "microseconds": {"tileweld": 1e5, "eager": 4e5}
    }
    axes = plots.plot_generation(report.BenchReport({}, [result])).axes[0]
    assert [bar.get_width() for bar in axes.patches] == [640, 160]


def test_docs_tables_list_each_faster_baseline(monkeypatch, tmp_path):
    page = tmp_path / "page.md"
    page.write_bytes((report.REPOSITORY_ROOT / "docs" / "benchmarks.md").read_bytes())
    monkeypatch.setattr(report, "RESULTS_DIRECTORY", tmp_path)
    results = [
        make_empty_result(name, "forward", {"best": 1}) | {"microseconds": {"tileweld": time, "eager": 9, "Liger": 2}}
        for name, time in (("faster", 1), ("slower", 3))
    ]
    report.write_json(data.get_stored_path("operators"), {"gpu": "local GPU"}, results)
    overview.update_tables(page)
    text = page.read_text(encoding="utf-8")
    assert "| 2 | 1 | local GPU |" in text
    assert "| --- |\n| slower | forward | Liger | 1.50× |\n\n" in text
    assert "## The autotuner" in text
