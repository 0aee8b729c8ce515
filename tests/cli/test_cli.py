import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tileweld.cli import demo, main, memory, tuning, workloads
from tileweld.cli.workloads import InputError, Workload


def get_error_message(arguments, capsys):
    assert main(arguments) == 2
    output, message = capsys.readouterr()
    assert (output, message.count("\n")) == ("", 1)
    assert len(message) < 600
    return message


@pytest.mark.parametrize("arch", ["sm_90", "SM90", "sm_90a", "9.0", "h100"])
@pytest.mark.parametrize("shared", ["114712", "114,712", "112KB"])
def test_occupancy_accepts_arch_and_size_spellings(arch, shared, capsys):
    assert main(["occupancy", "--arch", arch, "--registers", "168", "--warps", "4", "--shared", shared, "--json"]) == 0
    expected = {"blocks_per_sm": 2, "warps_per_sm": 8, "occupancy": 0.125, "limited_by": "shared_memory"}
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("occupancy --arch sm_70 --registers 32 --warps 4", "--arch must be one of sm_80"),
        ("occupancy --arch sm_90 --registers 300 --warps 4", "--registers must be from 1 to 255"),
        ("occupancy --arch sm_90 --registers 32 --warps 0", "--warps must be from 1 to 32"),
        ("occupancy --arch sm_90 --registers 32 --warps 4 --shared lots", "--shared must be a size"),
        ("tune", "name an operator and a shape"),
        ("tune conv 3x3", "'conv' is not one of the operators"),
        ("tune linear 8x8", "linear takes a shape MxKxN"),
        ("tune softmax", "softmax takes a shape MxN"),
        ("tune softmax 0x8", "positive integers"),
        ("tune softmax 1.5x8", "positive integers"),
        ("tune softmax 8x8 --dtype int8", "a dtype must be"),
        ("explain --file missing.txt", "missing.txt"),
        ("explain --file .", "Is a directory"),
        ("explain --file /dev/zero", "is a device"),
        ("explain gelu 4 096", "with x between the dimensions"),
        ("explain gelu 16384,768", "a comma separates dimensions only in parentheses"),
        ("explain gelu (4, 8", "positive integers"),
        ("explain gelu 4x8x", "positive integers"),
        ("explain gelu 4x096", "'096' in '4x096' has a leading zero; write 96"),
        ("explain gelu (4, 096)", "leading zero"),
        ("explain gelu 2097152Kx1", "at most 2147483647"),
        ("explain gelu 1xHUGE", "at most 2147483647"),
        ("explain gelu 2000000000x2000000000", "GiB of"),
        ("explain gelu 4x8 1000000x1000000 --backward", "GiB of"),
        ("explain matmul 2000000x1x2000000", "memory"),
        ("explain rope 1x4x2x2x7", "even head size"),
        ("explain rope 1x1x1x1x4096K", "head size"),
        ("occupancy --arch sm_90 --registers HUGE --warps 4", "--registers"),
        ("occupancy --arch sm_90 --registers 32 --warps 4 --shared HUGE", "--shared must be a size"),
        ("occupancy --arch sm_90 --registers 32 --warps 4 --shared 0,096", "--shared must be a size"),
        ("occupancy --arch sm_90 --registers 32 --warps 4 --shared 114712KB", "--shared must be at most"),
        ("demo --steps 0", "--steps must be from 1 to 100000"),
        ("demo --steps 1000000000000", "--steps must be from 1 to 100000"),
        ("demo --steps 10**12", "--steps"),
    ],
)
def test_invalid_arguments_exit_with_one_line(line, message, capsys):
    assert message in get_error_message(line.replace("HUGE", "9" * 5000).split(), capsys)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("4,096", "4096"),
        ("4,096 8,192", "4096"),
        ("(4,096)", "4096"),
        ("(16,384, 768)", "16384"),
        ("[128,768]", "128x768"),
        ("16,384x768", "16384"),
        ("8x16,384x768", "16384"),
        ("1,048,576 × 8", "1048576"),
    ],
)
def test_ambiguous_comma_is_rejected_with_fix(text, fix, capsys):
    message = get_error_message(["explain", "gelu", *text.split()], capsys)
    assert "comma" in message
    assert f" {fix} for" in message


@pytest.mark.parametrize(
    "text",
    [
        "16384x768",
        "16384X768",
        "16384 × 768",
        "(16384, 768)",
        "[16384,768]",
        "16k x 768",
        "16_384*768",
        "16Kx768",
        "torch.Size([16384, 768])",
    ],
)
@pytest.mark.parametrize("name", ["layer_norm", "LayerNorm", "layer-norm"])
def test_parse_accepts_operator_and_shape_spellings(name, text):
    expected = [workloads.Workload("layer_norm", (16384, 768), torch.bfloat16)]
    for words in ([text], text.split()):
        assert workloads.parse_workloads([name, *words], [torch.bfloat16]) == expected


@pytest.mark.parametrize(
    "text", ["8x768, 128x768", "8 x 768; 128 x 768", "8x768, 128x768,", "(8, 768) (128, 768)", "[8, 768], 128x768"]
)
def test_parse_accepts_several_shapes(text):
    parsed = workloads.parse_workloads(["layer_norm", *text.split()], [torch.bfloat16])
    assert [workload.sizes for workload in parsed] == [(8, 768), (128, 768)]


def test_parse_dtypes_accepts_aliases():
    assert workloads.parse_dtypes("BF16, torch.half,float") == [torch.bfloat16, torch.float16, torch.float32]


def test_explain_reads_workload_file(tmp_path, capsys):
    (tmp_path / "work.txt").write_bytes("\ufeff# comment\r\ngelu 4x8 2x8\r\n\r\nSoftmax 4 x 8  # 4,096\r\n".encode())
    assert main(["explain", "--file", str(tmp_path / "work.txt"), "--backward", "--json"]) == 0
    reports = json.loads(capsys.readouterr().out)
    assert list(reports) == ["gelu 4x8 bfloat16", "gelu 2x8 bfloat16", "softmax 4x8 bfloat16"]
    assert [call["name"] for call in reports["softmax 4x8 bfloat16"]] == ["softmax", "softmax backward"]


@pytest.mark.cpu
def test_file_and_dtype_options_are_repeatable(tmp_path, capsys):
    first, second = tmp_path / "first.txt", tmp_path / "second.txt"
    first.write_text("gelu 4×8", encoding="utf-8-sig")
    second.write_text("gelu 2×8", encoding="utf-8")
    assert main(["explain", f"--file={first}", f"--file={second}", "--dtype=fp16", "--dtype=fp32", "--json"]) == 0
    reports = json.loads(capsys.readouterr().out)
    assert list(reports) == [f"gelu {row_count}x8 {dtype}" for row_count in (4, 2) for dtype in ("float16", "float32")]


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("gelu 2×8", "cp1252", "work.txt is not UTF-8"),
        ("gelu 2x8", "utf-16", "work.txt is not UTF-8"),
        ("gelu 2x8", "utf-16-le", "work.txt is not UTF-8"),
        ("gelu 2x8\n\ngelu 4,096", "utf-8", "work.txt:3: the comma in '4,096'"),
    ],
)
def test_file_error_names_cause(text, encoding, expected, tmp_path, capsys):
    (tmp_path / "work.txt").write_text(text, encoding=encoding)
    assert expected in get_error_message(["explain", "--file", str(tmp_path / "work.txt")], capsys)


def test_explain_reads_pipe(capsys):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor):
        with open(write_descriptor, "w") as writer:
            writer.write("gelu\n  4x8\n")
        assert main(["explain", "--json", "--file", f"/dev/fd/{read_descriptor}"]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["gelu 4x8 bfloat16"]


@pytest.fixture
def mock_run(monkeypatch):
    """Replace the GPU by one of 80 GiB on which workloads do nothing."""
    monkeypatch.setattr(tuning, "_get_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 << 30, 80 << 30))
    monkeypatch.setattr(workloads.Workload, "run", run := mock.Mock())
    return run


def test_tune_accepts_benchmark_table(mock_run):
    assert main(["tune", "--file", str(Path(__file__).parents[2] / "bench" / "table.txt")]) == 0
    assert mock_run.called


def test_tune_validates_memory_and_trials_path_first(mock_run, tmp_path, capsys):
    assert "GiB of GPU memory" in get_error_message(["tune", "gelu", "4x8", "256Kx256K"], capsys)
    assert "is a directory" in get_error_message(["tune", "gelu", "4x8", "--trials", str(tmp_path)], capsys)
    assert not mock_run.called


def test_trials_are_written_to_fifo_and_stdout(mock_run, tmp_path, capfd):
    assert main(["tune", "gelu", "4x8", "--trials", "/dev/stdout"]) == 0
    assert capfd.readouterr().out == "[]\n"
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert main(["tune", "gelu", "4x8", "--trials", str(fifo)]) == 0
        assert reader.read() == "[]\n"
    assert os.listdir(tmp_path) == ["fifo"]


@pytest.mark.parametrize(
    "side_effect",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA\nallocator"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB. " + "Allocator statistics. " * 40),
        lambda *_: torch.empty(1 << 60, dtype=torch.uint8),
    ],
)
def test_failed_allocation_exits_with_one_line(side_effect, mock_run, capsys):
    mock_run.side_effect = side_effect
    assert "out of memory" in get_error_message(["explain", "gelu", "4x8"], capsys)


def test_gpu_memory_check_counts_the_output(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 << 30, 80 << 30))
    with pytest.raises(InputError, match="7451 GiB of GPU memory"):
        Workload("matmul", (2000000, 1, 2000000), torch.bfloat16).check_memory("cuda", backward=False)


@pytest.mark.parametrize("error_type", [RuntimeError, ValueError])
def test_kernel_failure_propagates(error_type, mock_run):
    mock_run.side_effect = error_type("illegal memory access")
    with pytest.raises(error_type, match="illegal memory access"):
        main(["explain", "gelu", "4x8"])


@pytest.mark.parametrize(
    ("cgroup", "limit_path", "limit", "expected"),
    [
        ("0::/job/step", "job/memory.max", "4096", 4096),
        ("0::/", "memory.max", "max", 8192),
        ("4:memory:/docker/id", "memory/memory.limit_in_bytes", "2048", 2048),
    ],
)
def test_available_host_bytes_respects_cgroup_limit(cgroup, limit_path, limit, expected, tmp_path):
    contents = {
        "proc/meminfo": "MemAvailable:   8 kB",
        "proc/self/cgroup": cgroup,
        f"sys/fs/cgroup/{limit_path}": limit,
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.get_available_host_bytes(tmp_path) == expected


@pytest.mark.parametrize("operator", workloads.OPERATORS)
def test_explain_runs_every_operator(operator, capsys):
    assert main(["explain", operator, "x".join(["16"] * len(workloads.OPERATORS[operator].sizes))]) == 0
    assert " program" in capsys.readouterr().out


def test_demo_trains_and_reports_device():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "tileweld", "demo", "--steps", "4"], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "The losses agree" in process.stdout
    assert ("ms a step" in process.stdout) == ("interpreter" not in process.stdout) == torch.cuda.is_available()


@pytest.mark.parametrize("last", [3.0, math.nan])
def test_demo_fails_if_losses_diverge(last, monkeypatch, capsys):
    monkeypatch.setattr(
        demo,
        "_train_model",
        lambda name, *rest: demo.TrainingResult([2.0] * 19 + [last if name == "tileweld" else 2.0], 1, 1),
    )
    assert main(["demo"]) == 1
    assert "DIVERGED" in capsys.readouterr().out


def test_export_of_empty_cache_suggests_tune(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    assert main(["cache", "export", str(tmp_path / "out.json")]) == 2
    assert "tileweld tune" in capsys.readouterr().err
