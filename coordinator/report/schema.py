"""The report's JSON Schema."""

from __future__ import annotations

from typing import Any

from fleetcheck.coordinator.report.model import SCHEMA, report_adapter


def _stable(schema: Any) -> Any:
    """Leave out the parts that change between releases of pydantic."""
    if not isinstance(schema, dict):
        return [_stable(item) for item in schema] if isinstance(schema, list) else schema
    return {
        key: _stable(value)
        for key, value in sorted(schema.items())
        if key not in ("title", "default") and (key, value) != ("additionalProperties", True)
    }


def report_schema() -> dict[str, Any]:
    schema = _stable(report_adapter().json_schema())
    schema["properties"]["schema"] = {"const": SCHEMA}
    schema["required"] += ["schema", "groups", "nodes"]
    return {"title": f"fleetcheck report, schema {SCHEMA}", **schema}
