"""Checkpoints as maps from names to bytes, ways to damage them, and their verdicts."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

PAGE = 4096
SNAPSHOT = "snapshots/" + "5e" * 20
Depth = Literal["headers", "values"]
Files = dict[str, bytes]


@dataclass(frozen=True)
class Symlink:
    """A relative symbolic link, which may point at nothing."""

    target: str


Tree = Mapping[str, bytes | Symlink]


@dataclass(frozen=True)
class Case:
    """One checkpoint and its verdict; `entry` is what a loader is pointed at."""

    name: str
    files: Tree
    why: str
    expect: Literal["pass", "fail"]
    names: str | None = None
    depth: Depth = "headers"
    entry: str = ""


def healthy(name: str, files: Tree, why: str, entry: str = "") -> Case:
    """Label a checkpoint that must pass at every depth."""
    return Case(name, files, why, "pass", entry=entry)


def damaged(
    name: str,
    files: Tree,
    names: str | None,
    why: str,
    depth: Depth = "headers",
    entry: str = "",
) -> Case:
    """Label a checkpoint that must fail once it is read to `depth`."""
    return Case(name, files, why, "fail", names, depth, entry)


def to_json(value: object) -> bytes:
    """Encode with sorted keys, so equal values give equal bytes."""
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def without(items: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Copy a mapping minus `keys`, all of which must be present."""
    kept = dict(items)
    for key in keys:
        del kept[key]
    return kept


def overwrite(data: bytes, start: int, patch: bytes) -> bytes:
    """Replace a byte range without changing the length."""
    if start + len(patch) > len(data):
        raise ValueError("patch runs past the end of the file")
    return data[:start] + patch + data[start + len(patch) :]


def with_hole(data: bytes) -> bytes:
    """Zero a page-aligned middle third, like a download chunk never written."""
    third = len(data) // 3 // PAGE * PAGE
    return overwrite(data, third, bytes(third))


def hub_cache(files: Files) -> dict[str, bytes | Symlink]:
    """Lay files out as a hub cache does: named links into a blob folder."""
    tree: dict[str, bytes | Symlink] = {}
    for name, data in files.items():
        blob = "blobs/" + hashlib.sha256(data).hexdigest()
        tree[blob] = data
        tree[f"{SNAPSHOT}/{name}"] = Symlink("../../" + blob)
    return tree


def write_tree(folder: Path, files: Tree) -> Path:
    """Write the files below `folder`, and return it."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Symlink):
            path.symlink_to(content.target)
        else:
            path.write_bytes(content)
    return folder
