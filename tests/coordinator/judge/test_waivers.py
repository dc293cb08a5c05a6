import pytest
import yaml

from fleetcheck.checks.observations import Fact, Finding
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.spec.loading import load_spec
from tests.support.cli import write_spec
from tests.support.fleets import COMMAND, TODAY, group_of, judge, judged, numbered, result_on

FAILED = Finding("command.failed", subject="probe", message="exited with 1\nits output")
WAIVER = {"check": "command", "reason": "fan on order", "expires": str(TODAY)}


def test_a_waived_failure_warns_with_its_reason_through_its_last_day():
    report = judged({"a": [FAILED]}, waivers=[WAIVER])
    (finding,) = result_on(report, "a").findings
    assert (report.verdict, finding.code, finding.severity) == ("pass", "command.failed", "warn")
    assert finding.message == "exited with 1 (waived until 2026-12-25: fan on order)\nits output"


def test_an_expired_waiver_fails_again_and_says_so_once():
    seen = numbered([FAILED, Fact("bios", version)] for version in "aab")
    report = judged(seen, waivers=[WAIVER | {"expires": "2026-12-24"}])
    assert report.verdict == "fail"
    assert result_on(report, "gpu-2").findings[0].message.count("expired on 2026-12-24") == 1


def test_a_renewal_outranks_an_expired_waiver():
    assert judged({"a": [FAILED]}, waivers=[WAIVER | {"expires": "2020-01-01"}, WAIVER]).passed


def test_it_covers_only_its_nodes_and_code_and_never_an_error():
    other = Finding("limit.below", message="slow")
    error = Finding("command.not_started", severity="error", message="missing")
    seen = {"a-1": [FAILED], "a-2": [FAILED, other], "a-3": [FAILED, error], "b": [FAILED]}
    report = judged(seen, waivers=[WAIVER | {"code": "command.*", "nodes": "a-*"}])
    assert [node.status for node in report.nodes] == ["warn", "fail", "error", "fail"]


def test_it_covers_what_comparing_finds():
    seen = numbered([Fact("bios", version)] for version in "aab")
    waiver = WAIVER | {"code": "fleet.drift"}
    report = judged(seen, waivers=[waiver], compare={"drift": "fail"})
    assert (report.verdict, result_on(report, "gpu-2").status) == ("pass", "warn")


def test_a_waived_need_is_met():
    first, second = {**COMMAND, "name": "fan"}, {**COMMAND, "needs": "fan"}
    group = group_of(first, second, waivers=[WAIVER | {"check": "fan", "expires": "2999-01-01"}])
    report = judge(group, ["a"], lambda _, entry: [FAILED] * (entry.name == "fan"))
    assert (report.exit_code, report.nodes[0].results[1].status) == (0, "pass")
    assert "waived until 2999-01-01: fan on order" in str(report)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"waivers": [WAIVER | {"check": "comand"}]}, "did you mean `command`"),
        ({"waivers": [WAIVER | {"code": "command.faild"}]}, "did you mean `command.failed`"),
        ({"waivers": [WAIVER | {"code": "check.timeout"}]}, "cannot be waived"),
        ({"waivers": [WAIVER | {"expires": "2027-02-30"}]}, "not a date"),
        ({"waivers": [WAIVER | {"reason": " "}]}, "needs a `reason`"),
        ({"waivers": [WAIVER | {"nodes": []}]}, "`nodes` is empty"),
        ({"waivers": [WAIVER | {"nodes": ""}]}, "cannot be empty"),
        ({"waivers": [{"check": "command", "reason": "r"}]}, "`expires` is required"),
        ({"waivers": [{"reason": "r", "expires": "2027-01-01"}]}, "needs `check` or `code`"),
        ({"compare": {"tolerance": 15}}, "as in 15%"),
        ({"compare": {"drift": "fial"}}, "did you mean `fail`"),
        ({"compare": {"ignore": ["driver"]}}, "takes CHECK.NAME"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, keys, expected):
    with pytest.raises(UsageError, match=r"spec\.yaml:\d+: ") as caught:
        load_spec(write_spec(tmp_path, COMMAND, **keys))
    assert expected in str(caught.value)


def test_a_group_adds_to_the_top_level(tmp_path):
    top = {
        "compare": {"drift": "fail", "tolerance": "20%", "ignore": "command.a"},
        "waivers": WAIVER,
    }
    own = yaml.safe_load("{compare: {tolerance: 5%, ignore: command.b}}") | {"waivers": [WAIVER]}
    (group,) = load_spec(write_spec(tmp_path, COMMAND, **top, groups={"g": own})).groups
    assert (group.compare.drift, group.compare.tolerance) == ("fail", 0.05)
    assert (group.compare.ignore, len(group.waivers)) == (("command.a", "command.b"), 2)
