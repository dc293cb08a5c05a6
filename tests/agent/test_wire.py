import pytest

from fleetcheck import Fact, Finding, Measurement, NotChecked, Skipped, Step, Summary, Unit
from fleetcheck.agent import wire
from tests.support.fleets import judged


class OwnFinding(Finding):
    pass


@pytest.mark.parametrize(
    ("yielded", "received"),
    [
        (
            Finding("a.b", subject=1, message=2.5, hint=None),
            Finding("a.b", subject="1", message="2.5"),
        ),
        (Finding("a.b", message=["x"], path=None), Finding("a.b", message="['x']")),
        (OwnFinding("a.b", message="m"), Finding("a.b", message="m")),
        (NotChecked(0, None), NotChecked("0", "")),
        (Summary(8), Summary("8")),
        (Skipped(None), Skipped("")),
        (Fact(1, None), Fact("1", None)),
        (Step(1, "half"), Step("1")),
        (Measurement("m", 1, Unit.NUMBER, hardware=None), Measurement("m", 1, Unit.NUMBER)),
    ],
)
def test_a_value_of_the_wrong_type_becomes_text(yielded, received):
    assert wire.decode(wire.encode(yielded)) == received
    assert judged({"a": [received]}).to_json()
