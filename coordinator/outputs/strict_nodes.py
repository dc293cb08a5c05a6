"""The names of the nodes that passed with no failure waived or softened, one per line."""

from fleetcheck.coordinator.outputs.passing_nodes import excused_nodes, name_lines
from fleetcheck.coordinator.report.model import Report


def render(report: Report) -> str:
    excused = excused_nodes(report)
    return name_lines(name for name in report.passing_nodes if name not in excused)
