import pytest

from fleetcheck.coordinator.commands.validate import print_plan
from fleetcheck.coordinator.plan import make_plan
from fleetcheck.coordinator.report.model import Filters
from tests.support.fleets import spec_of


@pytest.mark.parametrize(("apply", "effect"), [("true", "takes"), ("false", "only says")])
def test_the_plan_shows_what_the_monitor_would_do(capsys, apply, effect):
    spec = spec_of(
        schedules=[{"name": "nightly", "cron": "0 3 * * *", "level": "standard"}],
        quarantine={"via": "slurm", "after": "3", "apply": apply},
    )
    print_plan(make_plan(spec, Filters()))
    *_, schedule, quarantine = capsys.readouterr().out.splitlines()
    assert schedule == "  schedule nightly: level standard at `0 3 * * *`"
    assert quarantine.startswith(f"  quarantine: {effect}")
    assert quarantine.endswith("after 3 failed rounds")
