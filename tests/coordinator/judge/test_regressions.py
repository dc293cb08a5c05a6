import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.observations import Finding
from tests.support.fleets import blamed, group_of, judge, judged, numbered, result_on, speed

CODE = "fleet.regression"


def fleet(*values, **about):
    return numbered([speed(value, **about)] for value in values)


def test_a_whole_fleet_that_slowed_has_no_outlier_and_fails():
    report = judged(fleet(80, 80, 80), baseline=judged(fleet(100, 100, 100)))
    assert (report.verdict, blamed(report, "fleet.outlier")) == ("fail", {})
    expected = "is 80, 20% below its own value in the baseline (100); measured twice"
    assert [found[0].message for found in blamed(report, CODE).values()] == [expected] * 3


@pytest.mark.parametrize(("rule", "status"), [("warn", "warn"), ("off", "pass")])
def test_the_spec_sets_what_it_costs(rule, status):
    report = judged(fleet(50), baseline=judged(fleet(100)), compare={"regressions": rule})
    assert (report.nodes[0].status, report.findings) == (status, ())


@given(st.lists(st.floats(0, 1e15), min_size=1, max_size=8), st.sampled_from(["higher", "lower"]))
def test_a_run_never_regresses_from_itself(values, better):
    seen = fleet(*values, better=better)
    assert not blamed(judged(seen, baseline=judged(seen)), CODE)


def test_a_short_dip_and_a_gain_are_no_regressions():
    report = judged(fleet(50, 300), again={"gpu-0": [speed(99)]}, baseline=judged(fleet(100, 100)))
    assert [node.status for node in report.nodes] == ["pass", "pass"]


def test_luck_in_the_baseline_is_no_standard_but_a_faster_node_keeps_its_own():
    baseline = judged(fleet(100, 100, 100, 110, 200))
    assert blamed(judged(fleet(100, 100, 100, 95, 100), baseline=baseline), CODE).keys() == {
        "gpu-4"
    }


def test_renamed_nodes_are_compared_with_the_median_for_their_hardware():
    report = judged(
        {"pod-x": [speed(70)], "pod-y": [speed(97)]}, baseline=judged(fleet(100, 101, 99))
    )
    assert blamed(report, CODE).keys() == {"pod-x"}


@pytest.mark.parametrize(
    "before", [[speed(100, hardware="B200")], [speed(100), Finding("x.y", message="zeros")], []]
)
def test_a_baseline_with_nothing_to_compare_says_so(before):
    report = judged(fleet(10), baseline=judged({"gpu-0": before}))
    assert [finding.code for finding in report.findings] == ["fleet.baseline_unused"]
    assert "regressions in speed" in [p.subject for p in result_on(report, "gpu-0").not_checked]


@pytest.mark.slow
def test_noise_in_both_runs_raises_no_alarm_in_99_of_100_fleets():
    seeded, group, nodes = random.Random(6), group_of(), list(numbered(range(64)))

    def run(baseline=None):
        return judge(group, nodes, lambda *_: [speed(seeded.gauss(100, 3))], baseline)

    assert sum(run(run()).passed for _ in range(200)) >= 198
