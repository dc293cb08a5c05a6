"""The host's memory, and how much of it this process can take without being killed for it."""

from __future__ import annotations

from pathlib import Path

from fleetcheck.checks.lib.hardware.sysfs import read_int, read_pairs, read_text, to_int

# The files of cgroup v2, then v1: mount point, limit, usage, and the cache that can be dropped.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def _meminfo_bytes(root: Path, *keys: str) -> int:
    """The value of the first key that /proc/meminfo has, or 0."""
    meminfo = read_pairs(root / "proc/meminfo", ":")
    written = next((meminfo[key] for key in keys if key in meminfo), "")
    return (to_int(written.removesuffix(" kB")) or 0) * 1024


def total_host_bytes(root: Path = Path("/")) -> int:
    return _meminfo_bytes(root, "MemTotal")


def available_host_bytes(root: Path = Path("/")) -> int:
    room = [_meminfo_bytes(root, "MemAvailable", "MemFree")]
    own = [
        Path(line.split(":", 2)[-1]) for line in read_text(root / "proc/self/cgroup").splitlines()
    ]
    groups = {str(group).lstrip("/") for path in own for group in (path, *path.parents)}
    for mount, limit_file, usage_file, cache_key in _CGROUPS:
        for folder in (root / mount / group for group in groups):
            if (limit := read_int(folder / limit_file)) is not None:
                cache = to_int(read_pairs(folder / "memory.stat").get(cache_key)) or 0
                room.append(limit - (read_int(folder / usage_file) or 0) + cache)
    return max(min(room), 0)
