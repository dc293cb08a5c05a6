import itertools
import os

import pytest

import fleetcheck
from fleetcheck.agent import execution
from fleetcheck.agent.lock import machine_lock
from fleetcheck.agent.workspace import PREFIX, Workspace
from tests.support.cli import Running, run_local, write_spec
from tests.support.kinds import own_kind


def spans(ran):
    return {r["name"]: (r["facts"]["start"], r["facts"]["end"]) for r in ran.node()["results"]}


def overlap(one, other):
    return one[0] < other[1] and other[0] < one[1]


def span(folder, kind, name, **options):
    (folder / "met").mkdir(exist_ok=True)
    return own_kind(folder, kind, name=name, folder=folder / "met", **options)


@pytest.mark.slow
def test_passive_checks_run_side_by_side_and_benchmarks_alone(tmp_path):
    # Each passive check waits for the other two, so one after another they would time out.
    passive = [span(tmp_path, "Span", f"p{n}", meet=3, timeout=30) for n in range(3)]
    benchmarks = [span(tmp_path, "BenchmarkSpan", f"b{n}") for n in range(2)]
    ran = run_local(tmp_path, *benchmarks, *passive)
    assert ran.code == 0
    for (one, first), (other, second) in itertools.combinations(spans(ran).items(), 2):
        assert overlap(first, second) == (one[0] == other[0] == "p"), (one, other)


@pytest.mark.slow
def test_a_benchmark_is_alone_against_another_audit_too(tmp_path):
    checks = [span(tmp_path, "BenchmarkSpan", f"b{n}") for n in range(4)]
    command = ("run", write_spec(tmp_path, *checks), "--local", "--json", "-")
    with Running(*command) as one, Running(*command) as other:
        both = [one.finish(), other.finish()]
    assert [ran.code for ran in both] == [0, 0]
    times = [span for ran in both for span in spans(ran).values()]
    assert not any(itertools.starmap(overlap, itertools.combinations(times, 2)))


def test_a_run_removes_what_a_killed_one_left_but_not_a_live_ones(tmp_path):
    abandoned, live, new = (tmp_path / f"{PREFIX}{name}" for name in ("abandoned", "live", "new"))
    for folder in (abandoned, live, new):
        folder.mkdir()
    in_use = Workspace(live)
    for folder in (abandoned, live):
        os.utime(folder, (0, 0))
    Workspace(new).remove()
    assert list(tmp_path.iterdir()) == [live]
    in_use.remove()


@pytest.mark.slow
def test_behind_a_long_benchmark_quick_checks_go_ahead_and_others_give_up(tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "QUICK_LOCK_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(execution, "LOCK_TIMEOUT_SECONDS", 0.1)
    heavy = {"check": "imports", "names": ["os"], "timeout": "1s"}
    spec = fleetcheck.load_spec(write_spec(tmp_path, {"check": "command", "run": "true"}, heavy))
    with machine_lock(alone=True, wait=lambda: None):
        quick, standard = fleetcheck.run(spec, local=True).nodes[0].results
    assert (quick.status, standard.findings[0].code) == ("pass", "check.locked_out")
