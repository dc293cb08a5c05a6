"""Gives each finding about a file its full path, which is worked out from the finding's subject."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from fleetcheck.checks.base import Check, Host, code_info
from fleetcheck.checks.lib.formats.checkpoint import read_checkpoint
from fleetcheck.checks.lib.formats.layout import format_of
from fleetcheck.checks.lib.formats.locate import locate, parse_hub_id
from fleetcheck.checks.lib.mistyped_paths import path_mistake
from fleetcheck.checks.observations import Finding, FindingError, Observation

Result = TypeVar("Result")
Run = Callable[[Any, Host], Iterator[Observation]]

# Tells a file or subfolder that is absent from the name of a tensor.
_FILE_NAME = re.compile(r"\.(json|txt|jinja|model|tiktoken|py|md)$|/")


def with_paths(
    observations: Iterator[Observation] | Generator[Observation, None, Result],
    file_of: Callable[[Finding], Path | None],
) -> Generator[Observation, None, Result]:
    """Pass everything on, with a `path` on each finding that has none, yielded or raised."""

    def located(finding: Finding) -> Finding:
        file = None if finding.path else file_of(finding)
        # A URL or a bare `$VAR` names no file on the node.
        if not file or (path_mistake(str(file)) and not os.path.lexists(file)):
            return finding
        return replace(finding, path=str(file.absolute()))

    while True:
        try:
            seen = next(observations)
        except StopIteration as done:
            result: Result = done.value
            return result
        except FindingError as error:
            error.finding = located(error.finding)
            raise
        yield located(seen) if isinstance(seen, Finding) else seen


def locates_files(run: Run) -> Run:
    """Decorates the `run` of a kind whose `path` is a model."""

    @wraps(run)
    def located_run(check: Any, host: Host) -> Generator[Observation, None, None]:
        observations = run(check, host)
        try:
            yield from with_paths(observations, ModelFiles(check, check.path).file_of)
        finally:
            # Stop the kind's reader threads when its consumer stops early.
            if isinstance(observations, Generator):
                observations.close()

    return located_run


class ModelFiles:
    """Finds the file of one model that a finding is about. It reads nothing until it is asked."""

    def __init__(self, check: Check, model: Path) -> None:
        self._check, self._model = check, model

    def file_of(self, finding: Finding) -> Path | None:
        """The file that the subject names, or else the one to replace, or else the whole model."""
        subject, path = finding.subject, self._path
        if os.path.isabs(subject):
            return Path(subject)
        if path is None or subject == str(self._model):
            return path
        folder = path if os.path.isdir(path) else path.parent
        if subject and os.path.lexists(folder / subject):
            return folder / subject
        if (finding.action or code_info(self._check, finding.code).action) != "replace_file":
            return None
        if format_of(subject) or _FILE_NAME.search(subject):
            return folder / subject
        holders = self._holders.get(subject, [path])
        # The components of a pipeline, and the quantizations in a folder, share tensor names.
        return next((file for file in holders if _is_named(file, folder, finding)), holders[0])

    @cached_property
    def _path(self) -> Path | None:
        try:
            return locate(self._model)
        except FindingError:
            return None if parse_hub_id(str(self._model)) else Path(os.path.expanduser(self._model))

    @cached_property
    def _holders(self) -> dict[str, list[Path]]:
        holders: dict[str, list[Path]] = {}
        with suppress(FindingError):
            for file in read_checkpoint(self._model).files:
                for tensor in file.tensors:
                    holders.setdefault(tensor.name, []).append(file.path)
        return holders


def _is_named(file: Path, folder: Path, finding: Finding) -> bool:
    return f" {file.relative_to(folder)}" in finding.message
