import pytest

from fleetcheck import Level, UsageError
from fleetcheck.checks.registry import kind_names
from fleetcheck.coordinator.plan import make_filters, make_plan
from fleetcheck.coordinator.spec.default_plan import Served, default_spec


def planned(spec, level, only):
    try:
        (group,) = make_plan(spec, make_filters(level, only, None)).groups
    except UsageError as error:
        # Only a plan that knows what was asked for can add a hint.
        return str(error).partition(";")[0] if "the plan has no" in str(error) else str(error)
    return [entry.name for entry in group.entries]


def test_only_keeps_the_needs_of_needs():
    (group,) = default_spec(Served("/model"), Level.STANDARD, ["tokenizer"]).groups
    assert [entry.name for entry in group.entries] == ["checkpoint", "model", "tokenizer"]


@pytest.mark.slow
@pytest.mark.parametrize("level", Level)
def test_narrowing_early_changes_neither_the_plan_nor_its_refusal(level):
    whole = default_spec(Served("/model"), level)
    for kind in [*kind_names(), "chekpoint"]:
        for only in ([kind], [kind, "fit"]):
            narrow = default_spec(Served("/model"), level, only)
            assert planned(narrow, level, only) == planned(whole, level, only)
