"""Arguments that several commands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from fleetcheck.checks.base import Level
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.outputs.table import OUTPUTS
from fleetcheck.coordinator.plan import Plan, make_filters, make_plan
from fleetcheck.coordinator.report.loading import load_report
from fleetcheck.coordinator.spec.default_plan import default_spec
from fleetcheck.coordinator.spec.loading import load_spec

_OUTPUTS = "Outputs (a file, or - for stdout)"
_Command = TypeVar("_Command", bound=Callable[..., None])

SpecFile = Annotated[str, Argument(metavar="SPEC", help="The spec, a YAML file.")]
OptionalSpecFile = Annotated[
    str | None, Argument(metavar="[SPEC]", help="The spec. Without one, a default plan.")
]
Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="PATH_OR_HUB_ID",
        help="The model for the default plan. A hub id resolves in each node's own cache.",
    ),
]
Address = Annotated[
    str | None,
    Option(
        "--address",
        metavar="HOST:PORT",
        help="The Ray cluster; `local` starts an embedded one. "
        "Default: RAY_ADDRESS, else a cluster running on this machine, else an embedded one.",
    ),
]
Local = Annotated[bool, Option("--local", help="Check this machine, without Ray.")]
LevelCap = Annotated[
    str | None,
    Option(
        "--level",
        metavar="quick|standard|deep",
        help="Skip checks above this level. Default: all of a spec; quick without one.",
    ),
]
Only = Annotated[
    list[str] | None,
    Option("--only", metavar="NAME,...", help="Run these checks or kinds, and what they need."),
]
Nodes = Annotated[
    list[str] | None,
    Option("--nodes", metavar="GLOB,...", help="Check these nodes; all of them must pass."),
]
MaxParallel = Annotated[
    int | None, Option("--max-parallel", min=1, metavar="N", help="Nodes that may work at once.")
]
Baseline = Annotated[
    str | None,
    Option("--baseline", metavar="REPORT", help="A saved good run to compare performance with."),
]


def with_outputs(command: _Command) -> _Command:
    """Give a command one flag for each output. It receives their values as `**outputs`."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    for output in OUTPUTS:
        flag = Option(output.flag, metavar=output.takes, help=output.help, rich_help_panel=_OUTPUTS)
        parameters.append(
            inspect.Parameter(
                output.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[str | None, flag],
            )
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def as_input(file: str | None) -> Path | None:
    return Path(file) if file else None


def plan_from(
    spec_file: str | None,
    model: str | None = None,
    level: str | None = None,
    only: list[str] | None = None,
    nodes: list[str] | None = None,
    max_parallel: int | None = None,
    baseline: str | None = None,
) -> Plan:
    filters = make_filters(level, only, nodes)
    if spec_file is None:
        filters = replace(filters, level=filters.level or Level.QUICK)
        spec = default_spec(model, filters.level or Level.QUICK, filters.only)
    elif model is not None:
        raise UsageError('--model is for the default plan; in a spec, write `path: "${MODEL}"`')
    else:
        spec = load_spec(spec_file)
    spec = replace(spec, max_parallel=max_parallel or spec.max_parallel)
    if baseline is None:
        return make_plan(spec, filters)
    return replace(make_plan(spec, filters, load_report(baseline)), baseline_file=baseline)
