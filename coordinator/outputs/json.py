"""The whole report, in the form that `load_report` reads."""

from fleetcheck.coordinator.report.model import Report


def render(report: Report) -> str:
    return report.to_json()
