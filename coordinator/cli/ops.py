"""`fleetcheck ops`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

_MOST = (1 << 31) - 1


def ops(
    model: Annotated[
        str,
        typer.Argument(
            help="A GGUF, a transformers folder, or a hub id: REPO, REPO@REVISION or REPO:QUANT.",
            show_default=False,
        ),
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="FILE.json is portable; any other name gets llama.cpp's test format. - is stdout.",
            show_default=False,
        ),
    ],
    llama_cpp: Annotated[
        Path | None,
        typer.Option(metavar="PREFIX", help="Where llama.cpp is. Default: the usual places."),
    ] = None,
    context: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=_MOST, help="Tokens in the cache; 0 is the model's own."
        ),
    ] = 0,
    ubatch: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=_MOST, help="Tokens in one step of prompt processing."
        ),
    ] = 512,
    parallel: Annotated[
        int,
        typer.Option(metavar="N", min=1, max=_MOST, help="Sequences that generate side by side."),
    ] = 1,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code in a model's local folder.")
    ] = False,
) -> None:
    """Export the unique operations of a model's graphs, without loading its weights."""
    from fleetcheck.checks.serving.graph_ops.records import Settings
    from fleetcheck.coordinator.commands.ops.exporting import Order, describe, export_operations
    from fleetcheck.coordinator.outputs.files import STDOUT, require_writable, write_atomically

    require_writable(out)
    settings = Settings(context, ubatch, parallel)
    export, text = export_operations(Order(model, out, settings, llama_cpp, trust_remote_code))
    write_atomically(out, text)
    print(describe(export, out), file=sys.stderr if out == STDOUT else sys.stdout)
