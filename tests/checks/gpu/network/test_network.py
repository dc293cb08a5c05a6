"""Both sides run in this process, over loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetcheck.checks.base import Host
from fleetcheck.checks.gpu._workloads.supervisor import Outcome
from fleetcheck.checks.gpu.network.check import Network
from fleetcheck.checks.observations import Fact
from tests.support import rank_faults
from tests.support.observing import Observed, observe


def side(**options):
    return Network(**{"device": "cpu", "size": 1 << 16, "duration": 0.05, **options})


def second_role(rendezvous):
    return {"rank": 1, "partner": "a", "rendezvous": rendezvous}


def meet(scratch, first, second):
    seen = Observed([])
    with ThreadPoolExecutor(1) as pool:
        for one in first.run(Host(name="a", scratch=scratch, role={"rank": 0, "partner": "b"})):
            seen.observations.append(one)
            if isinstance(one, Fact):
                other = pool.submit(observe, second, role=second_role(one.value))
        return seen, other.result()


@pytest.mark.slow
def test_a_pair_agrees_on_the_work_though_their_sizes_differ(tmp_path):
    """These ranks are not forked: each is a new interpreter, as in production."""
    both = meet(tmp_path, side(), side(size=1 << 17, duration=0.2))
    assert [seen.status for seen in both] == ["pass", "pass"]
    assert all(seen.value("bus_bandwidth") > 0 for seen in both)
    assert both[0].facts["rendezvous"].startswith("127.0.0.1:")


@pytest.mark.slow
def test_zeros_fail_both_sides(tmp_path, monkeypatch):
    rank_faults.fork_ranks(monkeypatch, rank_faults.zeros)
    for seen in meet(tmp_path, side(), side()):
        assert "are zero" in seen.finding("network.wrong_result").message
        assert not seen.measurements


@pytest.mark.slow
def test_a_partner_that_hangs(tmp_path, monkeypatch):
    rank_faults.fork_ranks(monkeypatch, rank_faults.hang)
    first, second = meet(tmp_path, side(hang_after=2), side(hang_after=4))
    assert (first.status, second.status) == ("fail", "fail")
    assert first.finding("network.hang").subject == "link to b"


@pytest.mark.slow
def test_a_partner_that_never_comes(monkeypatch):
    rank_faults.fork_ranks(monkeypatch)
    seen = observe(side(meet_within=0.1), role={"rank": 0, "partner": "b"})
    assert (seen.status, seen.codes) == ("fail", ["network.unreachable"])


def test_a_partner_that_refuses():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        seen = observe(side(), role=second_role(f"127.0.0.1:{closed.getsockname()[1]}"))
    assert "Connection refused" in seen.finding("network.unreachable").message


def test_a_lone_node_skips():
    assert observe(side()).status == "skip"


def test_a_side_without_room_does_not_blame_the_link(monkeypatch):
    def run_ranks(*_, **__):
        yield from ()
        return Outcome("failed", "connect", 0, "OutOfMemoryError: CUDA out of memory.")

    monkeypatch.setattr("fleetcheck.checks.gpu._workloads.all_reduce.run_ranks", run_ranks)
    seen = observe(side(), role={"rank": 0, "partner": "b"})
    assert (seen.status, seen.codes) == ("error", ["network.not_started"])
