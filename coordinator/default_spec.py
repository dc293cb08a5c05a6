"""What `run` checks when it is given no spec."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from fleetcheck.checks.base import Level
from fleetcheck.checks.registry import builtin_kind, kind_names
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.spec.loading import spec_from
from fleetcheck.coordinator.spec.model import Spec
from fleetcheck.coordinator.spec.problems import Problems


def _host_checks() -> list[dict[str, Any]]:
    return [
        {"check": "paths", "writable": ["/tmp"]},
    ]


def _model_checks(model: str) -> list[dict[str, Any]]:
    """A hub id resolves only on the node, so it is each kind that skips a format it cannot use."""
    kinds = ["model", "weights", "digest", "disk"]
    later = [{"check": kind, "path": model, "needs": ["checkpoint"]} for kind in kinds]
    return [{"check": "checkpoint", "path": model}, *later]


def default_spec(model: str | None, level: Level) -> Spec:
    checks = _host_checks()
    arguments: tuple[str, ...] = ()
    if model is not None:
        if not model.strip():
            raise UsageError("--model is empty")
        arguments = ("--model", model)
        checks += _model_checks(os.path.abspath(model) if os.path.lexists(model) else model)
    checks = [
        entry
        for entry in checks
        if entry["check"] in kind_names()
        and builtin_kind(entry["check"]).level.depth <= level.depth
    ]
    name = os.path.basename(model.rstrip("/")) if model else ""
    spec = spec_from({"checks": checks}, Problems("the default plan"), name or "host")
    return replace(spec, arguments=arguments)
