"""Regenerates everything derived from the stored results: the notebooks, and the docs' plots and tables."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

from bench import plots, report
from bench.plots import overview

NOTEBOOK_PATHS = sorted(report.REPOSITORY_ROOT.glob("notebooks/*.ipynb"))
_DOCS_PLOTS = {"models.png": plots.plot_models, "generation.png": plots.plot_generation}


def execute_notebook(path: Path) -> nbformat.NotebookNode:
    """Return the executed notebook without this machine's timings, versions or warnings (which contain paths)."""
    notebook = nbformat.read(path, 4)
    metadata = dict(notebook.metadata)
    client = NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": path.parent}})
    client.execute()
    notebook.metadata = metadata
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def main() -> None:
    overview.update_tables(report.REPOSITORY_ROOT / "docs" / "benchmarks.md")
    for path in NOTEBOOK_PATHS:
        nbformat.write(execute_notebook(path), path)
        print(f"Executed {path.name}.")
    for name, plot in _DOCS_PLOTS.items():
        plot(plots.load_report("models")).savefig(report.REPOSITORY_ROOT / "docs" / name, dpi=110)
        print(f"Saved {name}.")
