"""`tileweld demo`: trains one small GPT twice, on torch.nn and on the drop-ins, and compares them."""

import argparse
import os
import statistics
import sys
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld import settings
from tileweld.cli import demo_model, progress
from tileweld.cli.demo_model import DemoConfig
from tileweld.settings import InputError

_GPU_CONFIG = DemoConfig(
    layer_count=6, hidden_size=768, head_count=12, sequence_length=256, batch_size=64, step_count=150
)
_CPU_CONFIG = DemoConfig(layer_count=1, hidden_size=32, head_count=2, sequence_length=16, batch_size=4, step_count=10)
_MAX_STEPS = 100_000
_TOLERANCE = 0.02  # of the loss, averaged over ten steps


class TrainingResult(NamedTuple):
    losses: list[float]
    step_ms: float
    peak_mib: float | None


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train a small GPT on torch.nn and on Tileweld, and compare them")
    parser.add_argument(
        "--steps", type=int, help=f"default: {_GPU_CONFIG.step_count} on a GPU, {_CPU_CONFIG.step_count} without"
    )
    parser.set_defaults(run=run_demo)


def run_demo(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and not 1 <= arguments.steps <= _MAX_STEPS:
        raise InputError(f"--steps must be from 1 to {_MAX_STEPS}, not {arguments.steps}")
    if not torch.cuda.is_available() and not settings.is_interpreting():
        # The interpreter has to be chosen before anything is imported.
        steps = [] if arguments.steps is None else ["--steps", str(arguments.steps)]
        os.execve(
            sys.executable, [sys.executable, "-m", "tileweld", "demo", *steps], os.environ | {"TRITON_INTERPRET": "1"}
        )
    on_gpu = not settings.is_interpreting()
    config = _GPU_CONFIG if on_gpu else _CPU_CONFIG
    config = config._replace(step_count=arguments.steps or config.step_count)
    if on_gpu:
        print(f"Training on {torch.cuda.get_device_name()}, under autocast. The first step compiles and tunes.")
    else:
        print(
            "No GPU in use: the same kernels run in Triton's interpreter, at a tiny size. This says nothing of speed."
        )
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    print(
        f"{config.layer_count} x {config.hidden_size} GPT, {config.batch_size} x {config.sequence_length} bytes a step,"
        " on Python's reference manual.",
        flush=True,
    )
    runs = {name: _train_model(name, config, text, "cuda" if on_gpu else "cpu") for name in ("torch.nn", "tileweld")}
    for name, result in runs.items():
        cost = f"  {result.step_ms:.1f} ms a step  {result.peak_mib:.0f} MiB at peak" if on_gpu else ""
        print(f"{name}  loss {result.losses[0]:.4f} -> {result.losses[-1]:.4f}{cost}")
    difference = compute_max_difference(*(result.losses for result in runs.values()))
    agree = difference <= _TOLERANCE
    outcome = "agree" if agree else "DIVERGED"
    print(f"The losses {outcome}: at most {difference:.2%} apart, where {_TOLERANCE:.0%} is allowed.")
    return 0 if agree else 1


def compute_max_difference(expected: list[float], actual: list[float]) -> float:
    """The largest relative difference between means of ten steps; NaN if any loss is."""
    means = [torch.stack([part.mean() for part in torch.tensor(losses).split(10)]) for losses in (expected, actual)]
    return (means[1] / means[0] - 1).abs().max().item()


def _train_model(name: str, config: DemoConfig, text: Tensor, device: str) -> TrainingResult:
    on_gpu = device == "cuda"
    model = demo_model.build_model(config, drop_ins=name == "tileweld").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if on_gpu else 1e-2, fused=on_gpu)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=config.step_count // 5 + 1)
    generator = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for step in range(1, config.step_count + 1):
        offsets = torch.randint(len(text) - config.sequence_length, (config.batch_size, 1), generator=generator)
        batch = text[offsets + torch.arange(config.sequence_length + 1)].to(device)
        if on_gpu and step == 2:
            torch.cuda.reset_peak_memory_stats()  # exclude the autotuner's scratch tensors
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = model(batch.long())
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
        progress.show_progress(step, config.step_count, f"{name}: loss {losses[-1]:.4f}")
    return TrainingResult(
        losses, 1000 * statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    )
