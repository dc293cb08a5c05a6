import errno
import os
from pathlib import Path

import pytest

from fleetcheck.checks.host.paths import Paths
from tests.support.observing import observe


def test_a_writable_folder_passes_and_is_left_as_it_was(tmp_path):
    observed = observe(Paths(writable=(tmp_path,), readable=(tmp_path, Path(__file__)), min_free=1))
    assert observed.status == "pass"
    assert observed.value("free", path=str(tmp_path)) > 0
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_created_only_on_request(tmp_path):
    folder = tmp_path / "a/b"
    assert observe(Paths(writable=(folder,))).codes == ["paths.missing"]
    assert not folder.exists()
    assert observe(Paths(writable=(folder,), create=True)).status == "pass"
    assert folder.is_dir()


def test_a_folder_that_refuses_even_root_fails():
    assert observe(Paths(writable=(Path("/proc"),))).codes == ["paths.not_writable"]


def test_a_file_in_a_folders_place_fails():
    assert observe(Paths(writable=(Path(__file__),))).codes == ["paths.not_writable"]


def test_too_little_room_says_how_much(tmp_path):
    finding = observe(Paths(writable=(tmp_path,), min_free=2**60)).finding("paths.full")
    assert "1024 PiB needed" in finding.message


def test_small_shared_memory_says_how_to_enlarge_it():
    assert "--shm-size" in observe(Paths(min_shm=2**60)).finding("paths.full").hint


def test_a_quota_that_shows_only_at_sync_fails(tmp_path, monkeypatch):
    def over_quota(descriptor):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", over_quota)
    assert observe(Paths(writable=(tmp_path,))).codes == ["paths.full"]


def test_a_dangling_link_and_an_unreadable_file_are_both_reported(tmp_path):
    (tmp_path / "link").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe")
    readable = (tmp_path / "link", tmp_path / "pipe", Path("/proc/self/mem"))
    observed = observe(Paths(readable=readable))
    assert observed.codes == ["paths.missing", "paths.not_readable"]
    assert "link to gone" in observed.findings[0].message


def test_nothing_to_check_is_refused():
    with pytest.raises(ValueError, match="nothing to check"):
        Paths()
