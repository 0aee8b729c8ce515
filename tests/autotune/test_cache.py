import json
import os
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import filelock
import pytest

from tileweld.autotune import cache
from tileweld.cli import main

KEY = ("GPU", "3.6.0", "Task 8x8", "abc")
ENTRY = {"config": {"warps": 4}, "microseconds": 1.5}
# Format version 1, as written by release 0.1.0. Every later release must read this text.
VERSION_1 = """{"format": "tileweld-tuning", "version": 1, "choices": {
 "GPU": {
  "3.6.0": {
   "Task 8x8": {"abc": {"config": {"warps": 4}, "microseconds": 1.5}}
  }
 }
}}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache" / "tuning.json"


def test_store_writes_format_version_1(path):
    cache.get_user_cache().store(KEY, ENTRY)
    assert path.read_text() == VERSION_1


@pytest.mark.filterwarnings("error")
def test_entries_with_obsolete_names_are_read_and_survive_merges(path):
    """The file has an entry for each task and configuration class of release 0.1.0, under that release's names."""
    old_path = Path(__file__).parents[1] / "data" / "tuning-0.1.0.json"
    path.write_bytes(old_path.read_bytes())
    expected = dict(cache.get_user_cache().entries)
    assert len(expected) == 12
    assert cache.format_entries(expected) == old_path.read_text(encoding="utf-8")
    cache.get_user_cache().store(KEY, ENTRY)
    assert cache.read_entries(path) == expected | {KEY: ENTRY}
    path.write_text(VERSION_1)
    assert main(["cache", "import", str(old_path)]) == 0
    assert cache.read_entries(path) == expected | {KEY: ENTRY}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_cache_reads_other_encodings_and_crlf(path, encoding):
    path.write_bytes(VERSION_1.replace("\n", "\r\n").encode(encoding))
    assert cache.get_user_cache().entries == {KEY: ENTRY}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1[:90], "is corrupt: it is not JSON"),
        ("\0" * 64, "is corrupt"),
        pytest.param("[" * 1_000_000, "nested too deeply", id="deep-document"),
        pytest.param(VERSION_1.replace("1.5", "[" * 100 + "]" * 100), "nested too deeply", id="deep-entry"),
        pytest.param(VERSION_1.replace("1.5", "9" * 5000), "is corrupt", id="long-integer"),
        ('{"name": "something else"}', "is not a Tileweld tuning file"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "has format version 2"),
        (VERSION_1.replace('{"warps": 4}', "4"), "is corrupt at choices > GPU > 3.6.0 > Task 8x8 > abc"),
    ],
)
def test_invalid_file_warns_once_and_is_not_overwritten(path, text, cause):
    path.write_text(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.get_user_cache().entries == {}
        cache.get_user_cache().store(KEY, ENTRY)
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert cache.get_user_cache().entries == {KEY: ENTRY}
    assert main(["cache", "show"]) == main(["cache", "import", str(path)]) == 2
    assert path.read_text() == text


def test_read_only_file_is_read_and_not_replaced(path):
    path.write_text(VERSION_1)
    path.chmod(0o444)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for source in "xy":
            cache.get_user_cache().store((*KEY[:3], source), ENTRY)
    assert ["read-only" in str(warning.message) for warning in caught] == [True]
    assert KEY in cache.get_user_cache().entries
    assert path.read_text() == VERSION_1


def test_concurrent_stores_keep_all_entries(path):
    program = """
import os
from tileweld.autotune import cache
for worker in range(8):
    if os.fork() == 0:
        for task in range(25):
            cache.get_user_cache().store(("GPU", "3.6.0", f"{worker} {task}", "abc"), {"config": {}})
        os._exit(0)
assert not any(os.wait()[1] for _ in range(8))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(cache.read_entries(path)) == 200


def test_export_and_import_merge_entries(path, tmp_path, monkeypatch, capsys):
    path.write_text(VERSION_1)
    export_path, other = tmp_path / "export.json", ("Other", *KEY[1:])
    assert main(["cache", "export", str(export_path)]) == 0
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path / "node"))
    cache.merge_into(tmp_path / "node" / "tuning.json", {other: ENTRY, KEY: {"config": {"warps": 8}}})
    assert main(["cache", "import", str(export_path)]) == 0
    assert cache.get_user_cache().entries == {KEY: ENTRY, other: ENTRY}
    export_path.write_text(json.dumps([1]))
    assert main(["cache", "import", str(export_path)]) == main(["cache", "export", str(export_path)]) == 2
    assert "is not a Tileweld tuning file" in capsys.readouterr().err
    assert export_path.read_text() == "[1]"


def test_export_fills_an_empty_file_and_keeps_its_permissions(path, tmp_path, capsys):
    path.write_text(VERSION_1)
    export_path = tmp_path / "export.json"
    export_path.touch(0o600)  # as from mktemp
    assert main(["cache", "export", str(export_path)]) == 0
    assert (export_path.read_text(), export_path.stat().st_mode & 0o777) == (VERSION_1, 0o600)


def test_show_reads_file_argument(path, tmp_path, capsys):
    export_path = tmp_path / "export.json"
    assert main(["cache", "show", str(export_path)]) == 2
    export_path.write_text(VERSION_1)
    assert main(["cache", "show", str(export_path)]) == main(["cache", "show"]) == 0
    assert capsys.readouterr().out == f"{export_path}: 1 choices\n{path}: 0 choices\n"


@pytest.fixture
def forbid_replacement(monkeypatch):
    """Without this, a regression would replace the real /dev/null when the tests run as root."""
    for module, name in ((os, "replace"), (filelock, "FileLock")):
        monkeypatch.setattr(module, name, lambda *paths, name=name: pytest.fail(f"{name} was called with {paths}"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["", " \t\r\n"])
def test_blank_file_is_an_empty_cache(path, text, encoding, capsys):
    path.write_bytes(text.encode(encoding))
    assert main(["cache", "show"]) == 0
    assert capsys.readouterr().out == f"{path}: 0 choices\n"
    cache.get_user_cache().store(KEY, ENTRY)
    assert path.read_text() == VERSION_1


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("forbid_replacement")
def test_symlink_to_null_device_keeps_choices_in_memory(path):
    path.symlink_to(os.devnull)
    cache.get_user_cache().store(KEY, ENTRY)
    assert cache.get_user_cache().entries == {KEY: ENTRY}
    assert main(["cache", "show"]) == 0
    assert main(["cache", "import", str(cache.TABLES / "h100.json")]) == 2
    assert path.is_symlink()


@pytest.mark.timeout(30)
@pytest.mark.parametrize("create", [os.mkfifo, os.mkdir])
def test_non_regular_cache_file_warns_once_without_blocking(path, tmp_path, create):
    create(target := tmp_path / "target")
    path.symlink_to(target)
    with pytest.warns(cache.CacheWarning, match="not a regular file") as caught:
        cache.get_user_cache().store(KEY, ENTRY)
    assert len(caught) == 1
    for arguments in (["show"], ["export", str(tmp_path / "out")], ["import", str(cache.TABLES / "h100.json")]):
        assert main(["cache", *arguments]) == 2
    assert not path.is_file()
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["cache", "target", "tuning.json"]


def test_store_follows_symlink_to_regular_file(path, tmp_path):
    path.symlink_to(tmp_path / "shared.json")
    cache.get_user_cache().store(KEY, ENTRY)
    assert path.is_symlink()
    assert (tmp_path / "shared.json").read_text() == VERSION_1


def test_export_writes_to_fifo(path, tmp_path):
    path.write_text(VERSION_1)
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert main(["cache", "export", str(fifo)]) == 0
        assert reader.read() == VERSION_1
    assert stat.S_ISFIFO(fifo.stat().st_mode)
    assert sorted(os.listdir(tmp_path)) == ["cache", "fifo"]


@pytest.mark.usefixtures("forbid_replacement")
@pytest.mark.parametrize("target", ["/dev/stdout", "/dev/fd/1"])
def test_export_to_stdout_prints_only_json(path, target, capfd):
    path.write_text(VERSION_1)
    assert main(["cache", "export", target]) == 0
    assert capfd.readouterr() == (VERSION_1, f"Copied 1 choices from {path} to {target}\n")


@pytest.mark.usefixtures("forbid_replacement")
def test_export_writes_to_null_device_and_appends_to_open_descriptor(path, tmp_path):
    path.write_text(VERSION_1)
    assert main(["cache", "export", os.devnull]) == 0
    (log_path := tmp_path / "log").write_text("header\n")
    with log_path.open("a") as log:
        assert main(["cache", "export", f"/dev/fd/{log.fileno()}"]) == 0
    assert log_path.read_text() == "header\n" + VERSION_1


def test_export_rejects_directory(path, tmp_path, capsys):
    path.write_text(VERSION_1)
    assert main(["cache", "export", str(path.parent)]) == 2
    assert "is a directory" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["cache"]


@pytest.mark.parametrize(("action", "expected"), [("show", ": 1 choices"), ("import", "Copied 1 choices")])
def test_show_and_import_read_pipe(path, action, expected, capsys):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor):
        with open(write_descriptor, "w") as writer:
            writer.write(VERSION_1)
        assert main(["cache", action, f"/dev/fd/{read_descriptor}"]) == 0
    assert expected in capsys.readouterr().out


def test_read_stops_at_size_limit(path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_FILE_BYTES", 100)
    path.write_text(VERSION_1)
    with pytest.raises(ValueError, match="exceeds"):
        cache.read_entries(path)
