"""Pairing blames the bad node, never its partner."""

from hypothesis import given
from hypothesis import strategies as st

from fleetcheck import Finding, Measurement, Unit
from fleetcheck.coordinator.audit.pairing import PairRun, results_by_pairing
from fleetcheck.coordinator.report.model import Result


def simulate(count, broken=(), slow=(), unaware=False):
    """Returns each node's result, and how many rounds it took."""
    rounds = []

    def side(node, pair):
        failed = set(pair) & set(broken) and not (unaware and node in broken)
        speed = Measurement("bus", 5 if set(pair) & set(slow) else 10, Unit.RATIO, "higher")
        findings = (Finding("network.wrong", message="sums"),) if failed else ()
        status = "fail" if failed else "pass"
        return Result(name="n", check="n", status=status, findings=findings, measurements=(speed,))

    def run_pairs(pairs):
        busy = [node for pair in pairs for node in pair]
        assert len(busy) == len(set(busy))
        rounds.append(pairs)
        return [PairRun({node: side(node, pair) for node in pair}) for pair in pairs]

    return results_by_pairing([f"n{number}" for number in range(count)], run_pairs), len(rounds)


def failed(results):
    return {node for node, result in results.items() if result.status == "fail"}


@given(st.integers(3, 33), st.data(), st.booleans())
def test_exactly_the_broken_nodes_fail(count, data, unaware):
    numbers = data.draw(st.sets(st.integers(0, count - 1), max_size=count // 3))
    broken = {f"n{number}" for number in numbers}
    results, _ = simulate(count, broken=broken, unaware=unaware and len(broken) == 1)
    assert len(results) == count
    assert failed(results) == broken


@given(st.integers(3, 33), st.data())
def test_only_the_slow_node_keeps_a_slow_figure(count, data):
    slow = f"n{data.draw(st.integers(0, count - 1))}"
    results, _ = simulate(count, slow=[slow])
    assert [node for node, r in results.items() if r.measurements[0].value < 10] == [slow]


def test_a_healthy_fleet_takes_one_round_and_one_bad_node_a_second():
    assert (simulate(64)[1], simulate(64, broken=["n17"])[1]) == (1, 2)


def test_two_nodes_cannot_be_told_apart_and_it_says_so():
    results, _ = simulate(2, broken=["n1"])
    assert failed(results) == {"n0", "n1"}
    assert all(result.not_checked for result in results.values())
