"""Records every trial of a few autotuning runs, for the autotuning notebook: `python -m bench.trials`."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

import tileweld as tw
from bench import command, report
from bench.targets import Result
from tileweld.cli import workloads

NORM_WORKLOAD, GEMM_WORKLOAD = "layer_norm 32768x768", "linear 4096x1024x4096"
FUSION_WORKLOADS = (
    "layer_norm_linear 1x768x3072",
    "layer_norm_linear 256x4096x4096",
    "layer_norm_linear 262144x128x384",
)


@contextlib.contextmanager
def use_empty_tuning_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, TILEWELD_CACHE_DIR=directory):
        yield


def record_trials(workload_text: str) -> list[Result]:
    """Comparing fusion strategies first tunes the kernels of each, for which `quick` mode is sufficient."""
    (workload,) = workloads.parse_workloads(workload_text.split(), [torch.bfloat16])
    with tw.tune("quick" if workload_text in FUSION_WORKLOADS else "full", again=True) as tuning:
        workload.run("cuda", backward=False)
    return [{"workload": workload_text, **record} for record in tuning.records()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trials", description=__doc__)
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.json (default: in bench/results/)")
    arguments = command.parse_arguments(parser)
    path, all_trials = (arguments.out or report.get_default_stem("-trials")).with_suffix(".json"), []
    with use_empty_tuning_cache():
        for workload_text in (NORM_WORKLOAD, GEMM_WORKLOAD, *FUSION_WORKLOADS):
            trials = record_trials(workload_text)
            all_trials += trials
            report.write_json(path, report.get_environment(), all_trials)
            print(f"{workload_text}: {len(trials)} trials", flush=True)


if __name__ == "__main__":
    main()
