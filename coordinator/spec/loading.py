"""From a file to a Spec."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetcheck.agent.protocol import BUILT_PREFIX
from fleetcheck.agent.secrets import redactor
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.spec.document import read_document
from fleetcheck.coordinator.spec.entries import Written, check_relations, finish_entry, read_entry
from fleetcheck.coordinator.spec.keys import ALL, VERSION, GroupKeys, Process, Selector, SpecKeys
from fleetcheck.coordinator.spec.kinds import code_to_carry
from fleetcheck.coordinator.spec.model import Group, Spec
from fleetcheck.coordinator.spec.policy import Compare, ignore_faults, waiver_faults
from fleetcheck.coordinator.spec.problems import Problems, Where
from fleetcheck.coordinator.spec.validation import build

MAX_BYTES = 4 << 20


def load_spec(path: str | os.PathLike[str], *, variables: Mapping[str, str] | None = None) -> Spec:
    """Read a spec, expanding `${...}` from `variables` (default: the environment).

    Raises UsageError, which lists every problem with its file and line.
    """
    if not os.fspath(path):
        raise UsageError("the spec's path is empty")
    file = Path(path)
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{file}: cannot read the spec: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UsageError(
            f"{file}: over {MAX_BYTES >> 20} MiB, so not a spec; for a model use --model"
        )
    problems = Problems(str(file))
    document = read_document(content, os.environ if variables is None else variables, problems)
    spec = spec_from(document, problems, file.stem, [file.absolute().parent, Path.cwd()])
    return replace(spec, arguments=(str(file),))


def spec_from(document: Any, problems: Problems, name: str, folders: Sequence[Path] = ()) -> Spec:
    """Validate plain data. `folders` are searched for the user's own kinds."""
    _require_known_format(document, problems)
    top = build(SpecKeys, document, (), problems)
    shared = _read_entries(document, (), problems, folders)
    groups = document.get("groups")
    read: dict[str, tuple[GroupKeys | None, list[Written]]] = {}
    for group, data in (groups if groups and isinstance(groups, dict) else {"all": {}}).items():
        where = ("groups", group)
        keys = build(GroupKeys, data or {}, where, problems)
        entries = shared + _read_entries(data, where, problems, folders)
        check_relations(entries, problems)
        if not entries and keys and not problems:
            owner = f"group `{group}`" if groups else "the spec"
            problems.add(where, f"{owner} has no checks; `fleetcheck checks` lists the kinds")
        for holder, place in ((top, ()), (keys, where)):
            if holder and (holder.python or "").startswith(BUILT_PREFIX):
                problems.add((*place, "python"), f"`{BUILT_PREFIX}` belongs on a single check")
        _check_policy(keys, data, entries, where, problems)
        read[group] = keys, entries
    everything = [entry for _, entries in read.values() for entry in entries]
    _check_policy(top, document, everything, (), problems)
    if problems or not top:
        raise problems.error()
    kinds = {entry.kind for _, entries in read.values() for entry in entries if entry.kind}
    return Spec(
        name=redactor(problems.secrets)(top.name or name),
        groups=tuple(_group(group, top, keys, es) for group, (keys, es) in read.items() if keys),
        max_parallel=top.max_parallel,
        user_modules={top: at for kind in kinds for top, at in code_to_carry(kind).items()},
        secrets=tuple(sorted(problems.secrets)),
        document=document,
    )


def _require_known_format(document: Any, problems: Problems) -> None:
    if not isinstance(document, dict):
        problems.add((), "a spec is a mapping with `checks:` or `groups:` at the top")
        raise problems.error()
    version = str(document.get("version"))
    if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
        message = f"this is a version {version} spec, and this fleetcheck reads up to {VERSION}"
        problems.add(("version",), f"{message}; upgrade fleetcheck")
        raise problems.error()


def _read_entries(
    holder: Any, where: Where, problems: Problems, folders: Sequence[Path]
) -> list[Written]:
    listed = holder.get("checks") if isinstance(holder, dict) else None
    if listed is not None and not isinstance(listed, list):
        problems.add((*where, "checks"), "`checks` must be a list: start each with `- check:`")
        return []
    return [
        read_entry(data, (*where, "checks", index), problems, folders)
        for index, data in enumerate(listed or ())
    ]


def _check_policy(
    keys: GroupKeys | None, data: Any, entries: list[Written], where: Where, problems: Problems
) -> None:
    """What names a check must name one that is there, and no name may give a secret away."""
    if keys is None or not all(entry.kind for entry in entries):
        return
    checks = [(entry.name, entry.kind) for entry in entries if entry.kind]
    written: Any = data["waivers"] if keys.waivers else ()
    for index, waiver in enumerate(keys.waivers):
        place = (*where, "waivers", index)
        for key, fault in waiver_faults(waiver, checks):
            problems.add((*place, key), fault)
        if (written[index] if isinstance(written, list) else written).get("nodes") == []:
            problems.add((*place, "nodes"), "`nodes` is empty; leave it out to mean every node")
    for fault in ignore_faults(keys.compare, checks) if keys.compare else ():
        problems.add((*where, "compare", "ignore"), fault)
    names = [((*e.where, "name"), e.name) for e in entries if e.keys and e.keys.name]
    if isinstance(keys.expect, tuple):
        names += [((*where, "expect"), name) for name in keys.expect]
    for place, name in names:
        if any(secret in name for secret in problems.secrets):
            problems.add(place, "this name holds a secret's value, and every output shows names")


def _group(name: str, top: SpecKeys, own: GroupKeys, entries: list[Written]) -> Group:
    process = Process(python=own.python or top.python, env=top.env | own.env)
    return Group(
        name=name,
        select=own.select or top.select or Selector(),
        expect=own.expect or top.expect,
        min_passing=own.min_passing or top.min_passing or ALL,
        compare=Compare().under(top.compare).under(own.compare),
        waivers=top.waivers + own.waivers,
        entries=tuple(finish_entry(entry, process) for entry in entries),
    )
