"""Checks a PEFT adapter: by itself, and against its base model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fleetcheck.checks.lib.adapters.adapter import ADAPTER_CONFIG, adapter_faults, read_adapter
from fleetcheck.checks.lib.adapters.base_model import read_base
from fleetcheck.checks.lib.adapters.comparison import base_faults
from fleetcheck.checks.lib.formats.weight_sets import WeightSet
from fleetcheck.checks.lib.text import counted, shortened
from fleetcheck.checks.observations import FindingError, NotChecked, Observation, Step, Summary


def judge_adapter(
    folder: Path, sets: Sequence[WeightSet], base: Path | None
) -> Iterator[Observation]:
    """Without `base`, the model that the adapter names is used if this node has it."""
    adapter = read_adapter(folder, sets)
    yield from adapter_faults(adapter)
    named = str(base or adapter.settings.get("base_model_name_or_path") or "")
    name = shortened(named or "its base model")
    summary = f"{shortened(adapter.settings.get('peft_type', 'an'))} adapter for {name}"
    yield Step(f"read the headers of {name}")
    try:
        model = read_base(named) if named and named.isprintable() else None
    except FindingError as error:
        if base is not None:
            message = f"{error.finding.message} (the adapter's `base`)"
            raise FindingError(replace(error.finding, message=message)) from error
        model = None
    if model is None:
        reason = f"whether the adapter matches {name}, which was not found; set `base`"
        yield NotChecked(ADAPTER_CONFIG, reason)
    else:
        yield from base_faults(adapter, model, name)
        summary += f", {counted(len(adapter.pairs), 'module')} compared with it"
    yield Summary(summary)
