"""What was asked for and did not run never counts as passed."""

import tempfile
from dataclasses import replace

import pytest

import fleetcheck
from fleetcheck import Check, UsageError
from fleetcheck.checks.base import run_check
from fleetcheck.checks.observations import Finding, Measurement, Skipped, Step
from fleetcheck.checks.units import Unit
from fleetcheck.coordinator.commands.planning import load_plan
from fleetcheck.coordinator.spec.default_plan import Served
from tests.support.fleets import COMMAND, MemoryFleet, audited, spec_of

FIT = {"check": "fit", "path": "/m"}
RATE = {"limits": {"rate": {"min": "400Gb/s"}}}
AFTER = {**COMMAND, "name": "after", "needs": ["fit"]}


def run(spec, nodes=("a",), seen=None, **flags):
    fleet = MemoryFleet(spec.groups[0], nodes, lambda _, entry: (seen or {}).get(entry.name, []))
    return audited(spec, fleet, **flags)


def statuses(report):
    return [result.status for result in report.nodes[0].results]


@pytest.mark.parametrize("keys", [{}, {"severity": "warn"}, {"limits": {"share": {"max": "1"}}}])
def test_a_check_that_skips_itself_is_an_error(keys):
    report = run(spec_of(COMMAND, FIT | keys, AFTER), seen={"fit": [Skipped("no GPU")]})
    assert (report.verdict, statuses(report)) == ("error", ["pass", "error", "skip"])
    assert "fit: did not run: no GPU" in str(report)


@pytest.mark.parametrize("by_option", [True, False])
def test_the_spec_may_allow_a_skip(by_option):
    spec = spec_of(COMMAND, {**FIT, "allow_skip": not by_option}, AFTER)
    seen = {"fit": [Skipped("no GPU", allowed=by_option)]}
    report = run(spec, seen=seen)
    assert (report.verdict, statuses(report)) == ("pass", ["pass", "skip", "skip"])


def test_a_node_does_not_pass_on_the_needs_of_what_was_named():
    spec = spec_of(COMMAND, {**FIT, "allow_skip": True, "needs": ["command"]})
    assert run(spec, seen={"fit": [Skipped("no GPU")]}, only="fit").verdict == "error"


def test_a_head_may_skip_what_was_named_if_the_spec_allows_it_and_another_node_ran_it():
    spec = spec_of(COMMAND, {**FIT, "allow_skip": True, "needs": ["command"]})

    def observe(node, entry):
        return [Skipped("no GPU")] * ((node, entry.name) == ("head", "fit"))

    report = audited(spec, MemoryFleet(spec.groups[0], ["head", "a"], observe), only="fit")
    assert report.passed
    assert "skipped fit: no GPU [head]" in str(report)


@pytest.mark.parametrize(
    ("keys", "status"),
    [({}, "skip"), (RATE, "error"), (RATE | {"when_absent": "skip"}, "skip")],
)
def test_limits_overrule_a_skip_that_no_option_asked_for(keys, status):
    seen = {"rdma": [Skipped("no adapter", allowed=True)]}
    assert statuses(run(spec_of({"check": "rdma", **keys}), seen=seen)) == [status]


def test_a_finding_that_a_kind_returns_is_not_lost():
    class Returns(Check):
        def run(self, host):
            yield Step("look")
            return Finding("own.bad", message="it is bad")

    assert [type(seen) for seen in run_check(Returns(), None)] == [Step, Finding]


def test_a_word_that_selects_nothing_is_named_in_the_verdict_and_the_report():
    spec = spec_of(COMMAND, {"check": "weights", "path": "/m"})
    report = run(spec, level="quick", only="command,weights,gpus")
    assert "only command; not run: weights,gpus" in str(report).split("\n")[0]
    assert [(f.code, f.subject) for f in report.findings] == [
        ("run.not_run", "weights"),
        ("run.not_run", "gpus"),
    ]


def test_the_default_plan_runs_what_only_names_and_lets_only_some_of_it_skip():
    plan = load_plan(None, Served(model="/m"), only=["model,weights,digest"])
    entries = {e.name: e.allow_skip for e in plan.groups[0].entries if plan.runs(e)}
    assert entries == {"checkpoint": True, "model": True, "weights": False, "digest": False}
    assert load_plan(None, Served(model="/m"), only=["fit"]).level.value == "quick"


@pytest.mark.parametrize(
    ("word", "model", "level", "hint"),
    [
        ("weights", None, None, "pass --model"),
        ("weights", "/m", "quick", "pass --level standard, or leave out --level"),
        ("endpoint", "/m", None, "pass --endpoint"),
        ("build", "/m", None, "write a spec that has it"),
    ],
)
def test_the_default_plan_says_how_to_run_what_it_lacks(word, model, level, hint):
    plan = load_plan(None, Served(model=model), level, [f"paths,{word}"])
    (finding,) = run(plan.spec, only=f"paths,{word}").findings
    assert finding.hint == hint
    with pytest.raises(UsageError, match=hint):
        load_plan(None, Served(model=model), level, [word])


def test_a_node_that_select_names_is_expected():
    report = run(spec_of(select={"nodes": ["a", "gpu-9"]}))
    assert (report.verdict, report.nodes[1].findings[0].code) == ("error", "node.missing")


@pytest.mark.parametrize(("absent", "keys"), [("gpu-9", {"expect": "1"}), ("gpu-*", {})])
def test_any_other_part_of_select_that_matches_nothing_is_a_warning(absent, keys):
    report = run(spec_of(select={"nodes": ["a", absent]}, **keys))
    assert report.passed
    assert f"`select` has {absent}, but no live node matches" in str(report)


def test_an_expected_node_that_select_rules_out_is_a_contradiction():
    report = run(spec_of(select={"head": "true"}, expect=["a"]))
    assert "a contradiction" in report.nodes[0].findings[0].message


@pytest.mark.parametrize("patterns", [["!n2"], ["n*", "!n2"], ["!n[2]", "n1", "n2", "n3"]])
def test_an_exclamation_mark_excludes(patterns):
    nodes = ["n1", "n2", "n3"]
    selected = run(spec_of(select={"nodes": patterns}), nodes)
    assert (selected.passing_nodes, selected.left_out) == (["n1", "n3"], ("n2",))
    fleet = MemoryFleet(spec_of().groups[0], nodes, lambda *_: [])
    filtered = audited(spec_of(), fleet, nodes=patterns)
    assert (filtered.verdict, filtered.passing_nodes) == ("pass", ["n1", "n3"])


def test_excluding_a_node_does_not_excuse_another_that_is_absent():
    def verdict(excluded):
        spec = spec_of(expect="3")
        fleet = MemoryFleet(spec.groups[0], ["n1", "n2"], lambda *_: [])
        return audited(spec, fleet, nodes=excluded)

    assert verdict("!n2").verdict == "error"
    assert verdict("!n3").passed
    assert "!n3: excludes no node" in str(verdict("!n3"))
    for nothing in ("!*", "!"):
        with pytest.raises(UsageError, match="--nodes"):
            verdict(nothing)


def test_a_run_finds_the_missing_unit_that_validate_cannot_know():
    spec = spec_of({**COMMAND, "limits": {"rate": {"min": "600"}}})
    report = run(spec, seen={"command": [Measurement("rate", 1e12, Unit.FLOPS)]})
    assert "600 has no unit, so it means 600 FLOPS" in str(report)


def test_a_task_is_light_by_the_level_of_its_entry():
    spec = spec_of(COMMAND, {**COMMAND, "name": "long", "level": "deep"})
    fleet = MemoryFleet(spec.groups[0], ["a"], lambda *_: [])
    audited(spec, fleet)
    assert [task.light for _, task in fleet.ran] == [True, False]


def test_excluding_a_node_of_another_group_does_not_lower_expect():
    spec = spec_of(expect="2", select={"head": "false"})
    fleet = MemoryFleet(spec.groups[0], ["n1", "head"], lambda *_: [])
    fleet.nodes[1] = replace(fleet.nodes[1], head=True)
    assert audited(spec, fleet, nodes="!head").verdict == "error"


def test_a_machine_without_room_for_temporary_files_gets_no_traceback(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc"])
    report = fleetcheck.run(spec_of(), local=True)
    assert (report.exit_code, "Traceback" in str(report)) == (3, False)
    assert "set TMPDIR" in str(report)
