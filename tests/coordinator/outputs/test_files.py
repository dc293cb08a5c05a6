import errno
import os
import subprocess
import threading
from pathlib import Path

import pytest

from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.outputs.files import write_atomically
from fleetcheck.coordinator.outputs.table import FILE_OUTPUTS
from tests.support.cli import COMMAND
from tests.support.fleets import hostile_report, judged


def test_a_reader_never_sees_half_a_file(tmp_path):
    path, texts = tmp_path / "out", ["a" * 500_000, "b" * 300_000]
    write_atomically(path, texts[0])
    writer = threading.Thread(target=lambda: [write_atomically(path, t) for t in texts * 10])
    writer.start()
    while writer.is_alive():
        assert path.read_text() in texts
    assert (path.read_text(), os.listdir(tmp_path)) == (texts[1], ["out"])


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "out").write_text("old")
    with pytest.raises(FileExistsError):
        write_atomically(path, "new", overwrite=False)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["out"])


def test_a_link_and_the_mode_survive(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_atomically(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ({"json": "nowhere/x"}, "its folder does not exist"),
        ({"json": "."}, "it is a folder"),
        ({"json": ""}, "empty"),
        ({"json": "x", "html": "./x"}, "already --json"),
        ({"json": "-", "junit": "-"}, "already --json"),
        ({"json": "good.json"}, "already an input"),
    ],
)
def test_an_output_that_would_be_lost_is_refused_beforehand(tmp_path, monkeypatch, paths, expected):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=expected):
        Delivery(paths, [tmp_path / "good.json"])


@pytest.mark.parametrize("output", FILE_OUTPUTS, ids=lambda output: output.name)
def test_stdout_carries_its_output_and_nothing_else(output, capsysbinary):
    report = hostile_report()
    assert Delivery({output.name: "-"}).deliver(report) == 1
    captured = capsysbinary.readouterr()
    assert captured.out.decode() == output.render(report)
    assert captured.err.startswith(b"FAIL")


@pytest.mark.parametrize("output", FILE_OUTPUTS, ids=lambda output: output.name)
@pytest.mark.parametrize("fails_at", [(os, "fsync"), (Path, "touch")], ids=["blocks", "inodes"])
def test_a_full_disk_leaves_no_earlier_pass(tmp_path, monkeypatch, output, fails_at):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "out").write_text("an earlier pass")
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(*fails_at, full)
    assert Delivery({output.name: str(path)}).deliver(judged({"a": []})) == 3
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "code"), [("", 0), ("--json -", 3)])
def test_a_closed_stdout_matters_only_to_an_output_sent_there(tmp_path, flags, code):
    (saved := tmp_path / "report.json").write_text(judged({"a": []}).to_json())
    script = f'"$@" report {saved} {flags} >&-'
    assert subprocess.run(["sh", "-c", script, "sh", *COMMAND], check=False).returncode == code
