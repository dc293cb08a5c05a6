"""The working folder of a job: fleetcheck itself, and the plan with its variables expanded."""

from __future__ import annotations

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.fleet.shipping import library_locations, package_files, source_files
from fleetcheck.coordinator.plan import Plan, make_filters, make_plan
from fleetcheck.coordinator.report.loading import load_report
from fleetcheck.coordinator.spec.loading import spec_from
from fleetcheck.coordinator.spec.problems import Problems

_PLAN = "plan.json"
_BASELINE = "baseline.json"
# Subfolders, so that they hide none of the head's own packages.
LIBRARIES = "vendored-libraries"
_USER = "user-modules"


def write_job_folder(plan: Plan, folder: Path) -> None:
    files = list(package_files(["__init__.py", "agent", "checks", "coordinator"]))
    for subfolder, modules in ((LIBRARIES, library_locations()), (_USER, plan.spec.user_modules)):
        for location in modules.values():
            files += ((f, subfolder / at) for f, at in source_files(Path(location), "*.py"))
    for file, relative in files:
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / relative)
    spec, filters = plan.spec, plan.filters
    saved = {
        "name": spec.name,
        "document": spec.document,
        "max_parallel": spec.max_parallel,
        "secrets": spec.secrets,
        # Only this machine knows their files and lines.
        "warnings": [asdict(warning) for warning in spec.warnings],
        "filters": [filters.level, filters.only or None, filters.nodes or None],
    }
    (folder / _PLAN).write_text(json.dumps(saved))
    if plan.baseline:
        (folder / _BASELINE).write_text(plan.baseline.to_json(), encoding="utf-8")


def read_plan(folder: Path) -> Plan:
    saved: dict[str, Any] = json.loads((folder / _PLAN).read_text())
    spec = spec_from(saved["document"], Problems("the spec"), saved["name"], [folder / _USER])
    spec = replace(spec, max_parallel=saved["max_parallel"], secrets=tuple(saved["secrets"]))
    spec = replace(spec, warnings=tuple(Finding(**warning) for warning in saved["warnings"]))
    baseline = load_report(folder / _BASELINE) if (folder / _BASELINE).exists() else None
    return make_plan(spec, make_filters(*saved["filters"]), baseline)
