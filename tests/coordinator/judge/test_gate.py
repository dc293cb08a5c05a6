from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.coordinator.judge.gate import judge_group, judge_node, overall
from fleetcheck.coordinator.judge.roster import Members
from fleetcheck.coordinator.report.model import NodeReport, Result
from fleetcheck.coordinator.spec.keys import MinPassing
from tests.support.fleets import group_of

GROUP = group_of()
STATUSES = st.lists(st.sampled_from(["pass", "warn", "fail", "error"]), max_size=8)


def gate(statuses, group=GROUP, filtered=False, dead=()):
    nodes = [NodeReport(name=str(n), group="all", status=s) for n, s in enumerate(statuses)]
    return judge_group(Members(group, dead=dead), nodes, filtered)


@given(STATUSES, st.none() | st.integers(1, 9), st.integers(1, 9))
def test_the_gate_passes_with_enough_nodes_and_fails_only_on_failures(statuses, expect, least):
    judged = gate(statuses, replace(GROUP, expect=expect, min_passing=MinPassing(count=least)))
    passing, failed = statuses.count("pass") + statuses.count("warn"), statuses.count("fail")
    assert (judged.verdict == "pass") == (passing >= least)
    hopeless = failed > 0 and max(expect or 0, len(statuses)) - failed < least
    assert (judged.verdict == "fail") == hopeless


@given(STATUSES)
def test_under_a_node_filter_all_must_pass_and_expect_is_set_aside(statuses):
    judged = gate(statuses, replace(GROUP, expect=20, min_passing=MinPassing(count=1)), True)
    assert (judged.verdict == "pass") == (bool(statuses) and set(statuses) <= {"pass", "warn"})


def test_a_share_rounds_up_and_counts_absent_nodes():
    judged = gate(["pass"] * 7, group_of(expect="8", min_passing="90%"))
    assert (judged.verdict, judged.min_passing) == ("error", 8)
    assert [finding.code for finding in judged.findings] == ["group.short"]


def test_an_empty_group_is_an_error_and_dead_nodes_warn():
    assert (gate([]).verdict, gate([]).findings[0].code) == ("error", "group.empty")
    judged = gate(["pass"], dead=("b",))
    assert (judged.verdict, judged.findings[0].code) == ("pass", "group.dead_nodes")
    assert overall([]) == overall([judged, gate([])]) == "error"
    assert overall([gate([]), gate(["fail"])]) == "fail"


@pytest.mark.parametrize(
    ("statuses", "lost", "expected"),
    [
        (["pass", "skip", "warn"], None, "warn"),
        (["error", "fail"], None, "fail"),
        (["skip", "skip"], None, "error"),
        ([], None, "error"),
        (["pass"], "it died", "error"),
        (["fail"], "it died", "fail"),
    ],
)
def test_a_node_has_its_worst_status(statuses, lost, expected):
    results = [Result(name=str(n), check="command", status=s) for n, s in enumerate(statuses)]
    assert judge_node("a", "all", results, lost).status == expected
