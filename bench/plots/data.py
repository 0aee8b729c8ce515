"""Loads the stored benchmark results, or measures new ones on the local GPU."""

import subprocess
import sys
import tempfile
from pathlib import Path

from bench import report

STORED_GPU = "h100-80gb-hbm3"
BENCHMARKS = ("operators", "models", "sweep", "trials")


def get_stored_path(benchmark: str) -> Path:
    if benchmark not in BENCHMARKS:
        raise ValueError(f"benchmark must be one of {', '.join(BENCHMARKS)}, not {benchmark!r}")
    return report.RESULTS_DIRECTORY / f"{STORED_GPU}{'' if benchmark == 'operators' else '-' + benchmark}.json"


def load_report(benchmark: str, *arguments: str, measure: bool = False) -> report.BenchReport:
    """With `measure=True`, run the benchmark's command with `arguments`. The stored files never change."""
    path = get_stored_path(benchmark)
    if not measure:
        return report.read_json(path)
    with tempfile.TemporaryDirectory() as output_directory:
        path, module = Path(output_directory, path.name), f"bench.{benchmark}".removesuffix(".operators")
        command = [sys.executable, "-m", module, *arguments, "--out", str(path)]
        process = subprocess.run(command, cwd=report.REPOSITORY_ROOT, capture_output=True, text=True)
        if not path.exists():
            raise RuntimeError(f"python -m {module} wrote no results:\n{(process.stdout + process.stderr)[-2000:]}")
        return report.read_json(path)
