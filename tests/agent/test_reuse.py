"""A monitor reuses a result only while nothing that it depends on has changed."""

import os
import sys
import time
import types

import pytest

from fleetcheck.agent import reuse
from fleetcheck.checks.lib.formats.locate import model_paths

LINES = [b"an observation"]


class Node:
    """A model, an interpreter's packages and one imported module, all in a folder."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        self.model, self.site = folder / "model", folder / "site"
        self.options, self.reading, self.max_age = b"shards: 2", "8 GPUs", 3600
        for path in (self.model / "sub", self.site / "torch-2.13.dist-info", self.site / "torch"):
            path.mkdir(parents=True)
        for path in (folder / "blob", self.model / "sub/config.json", self.site / "torch/nn.py"):
            path.write_text("good")
        (self.model / "weights").symlink_to(folder / "blob")
        (self.model / "loop").symlink_to(self.model)
        module = types.ModuleType("edited_in_place")
        module.__file__ = str(self.site / "torch/nn.py")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(sys, "path", [str(self.site)])

    def result(self):
        inputs = [self.model, self.reading]
        return reuse.SavedResult(self.folder / "saved", self.max_age, inputs, self.options)


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch)
    monkeypatch.setattr(reuse, "_SETTLE_SECONDS", 0.01)
    time.sleep(0.02)
    return node


def damage_and_hide_it(file):
    before = file.stat()
    file.write_text("evil")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "same size and mtime": lambda n: damage_and_hide_it(n.model / "sub/config.json"),
    "a link's target": lambda n: damage_and_hide_it(n.folder / "blob"),
    "a link's target removed": lambda n: (n.folder / "blob").unlink(),
    "permissions": lambda n: (n.model / "sub/config.json").chmod(0),
    "a new file": lambda n: (n.model / "sub/new").touch(),
    "an install": lambda n: (n.site / "peft-1.dist-info").mkdir(),
    "an uninstall": lambda n: (n.site / "torch-2.13.dist-info").rmdir(),
    "a module that shadows": lambda n: (n.site / "json.py").touch(),
    "an edited module": lambda n: damage_and_hide_it(n.site / "torch/nn.py"),
    "another interpreter": lambda n: n.patch.setattr(sys, "executable", "/bin/sh"),
    "a variable": lambda n: n.patch.setenv("HF_HOME", "/elsewhere"),
    "an option": lambda n: setattr(n, "options", b"shards: 3"),
    "a reading": lambda n: setattr(n, "reading", "7 GPUs"),
    "old age": lambda n: setattr(n, "max_age", 1e-6),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_ends_the_reuse(node, change):
    node.result().save(LINES)
    (node.site / "server.log").touch()
    age, lines = node.result().take()
    assert (age > 0, lines) == (True, LINES)
    CHANGES[change](node)
    assert node.result().take() is None


def test_a_change_while_the_check_runs_counts(node):
    running = node.result()
    damage_and_hide_it(node.folder / "blob")
    running.save(LINES)
    assert node.result().take() is None


def test_a_file_that_was_just_written_is_not_trusted(node, monkeypatch):
    monkeypatch.setattr(reuse, "_SETTLE_SECONDS", 60)
    node.result().save(LINES)
    assert node.result().take() is None


def test_system_libraries_count():
    assert any("/libc.so" in file for file in reuse._loaded_files())


def test_a_lone_file_depends_on_the_files_beside_it_but_not_on_the_folders(tmp_path):
    parts = [tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2)]
    for part in parts:
        part.touch()
    (tmp_path / "mounts").mkdir()
    assert set(model_paths(parts[0])) == set(parts)
