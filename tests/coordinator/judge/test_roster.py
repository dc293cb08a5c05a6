import pytest

from fleetcheck import UsageError, load_spec
from fleetcheck.coordinator.fleet.base import Node
from fleetcheck.coordinator.fleet.cluster.nodes import describe, name_nodes
from fleetcheck.coordinator.judge.roster import take_roster
from fleetcheck.coordinator.plan import make_filters, make_plan
from tests.support.cli import write_spec

NODES = [
    Node(name="head", head=True),
    Node(name="gpu-1", labels={"pool": "a"}),
    Node(name="gpu-2", labels={"pool": "b"}),
    Node(name="gpu-3", labels={"pool": "a"}, alive=False),
    Node(name="gpu-4", labels={"pool": "a"}, alive=False, drained=True),
]


@pytest.fixture
def roster(tmp_path):
    def take(nodes=None, **keys):
        spec = load_spec(write_spec(tmp_path, {"check": "command", "run": "true"}, **keys))
        return take_roster(make_plan(spec, make_filters(None, None, nodes)), NODES)

    return take


@pytest.mark.parametrize(
    ("select", "live"),
    [
        ({}, ("head", "gpu-1", "gpu-2")),
        ({"head": False}, ("gpu-1", "gpu-2")),
        ({"head": True}, ("head",)),
        ({"labels": {"pool": "a"}}, ("gpu-1",)),
        ({"nodes": ["*-2", "h*"], "head": False}, ("gpu-2",)),
    ],
)
def test_a_node_must_meet_every_key_of_select(roster, select, live):
    taken = roster(select=select)
    assert taken.groups[0].live == live
    assert set(taken.left_out) == {"head", "gpu-1", "gpu-2"} - set(live)


def test_a_drained_node_is_not_listed_as_dead(roster):
    assert roster().groups[0].dead == ("gpu-3",)


def test_another_node_does_not_stand_in_for_one_expected_by_name(roster):
    (members,) = roster(expect=["gpu-1", "gpu-9"], select={"head": False}).groups
    assert (members.live, members.missing) == (("gpu-1", "gpu-2"), ("gpu-9",))


def test_a_node_in_two_groups_is_refused(roster):
    with pytest.raises(UsageError, match="node gpu-1 is in groups a and b"):
        roster(
            groups={"a": {"select": {"labels": {"pool": "a"}}}, "b": {"select": {"head": False}}}
        )


def test_rechecking_a_dead_node_finds_it_missing_and_drops_other_groups(roster):
    groups = {pool: {"select": {"labels": {"pool": pool}}} for pool in "ab"}
    (members,) = roster(nodes="gpu-1,gpu-3", groups=groups).groups
    assert (members.live, members.missing) == (("gpu-1",), ("gpu-3",))


def row(identity, hostname, name=None, alive=True):
    return {
        "NodeID": identity,
        "NodeName": name or "address",
        "NodeManagerAddress": "address",
        "NodeManagerHostname": hostname,
        "Alive": alive,
        "Resources": {},
    }


def test_names_are_unique_and_a_restarted_host_appears_once():
    table = [
        row("0", "a", alive=False),
        row("1", "a"),
        row("2", "a"),
        row("3", "a", name="a-2"),
        row("4", "gone", alive=False),
    ]
    named = name_nodes(table)
    assert {name: each["NodeID"] for name, each in named.items()} == {
        "a": "1",
        "a-2": "3",
        "a-3": "2",
        "gone": "4",
    }
    assert not describe("gone", named["gone"]).alive


@pytest.mark.parametrize(
    ("deaths", "drained"),
    [
        (["AUTOSCALER_DRAIN_IDLE"], True),
        (["AUTOSCALER_DRAIN_PREEMPTED"], True),
        (["EXPECTED_TERMINATION"], False),
        (["AUTOSCALER_DRAIN_IDLE", "UNEXPECTED_TERMINATION"], False),
    ],
)
def test_only_a_drain_excuses_a_death(deaths, drained):
    from ray.core.generated.common_pb2 import NodeDeathInfo

    reasons = map(NodeDeathInfo.Reason.Value, deaths)
    table = [row("0", "a", alive=False) | {"DeathReason": reason} for reason in reasons]
    assert describe("a", name_nodes(table)["a"]).drained == drained


@pytest.mark.parametrize(("latest", "scaled_down"), [("0", False), ("1", True)])
def test_a_machines_latest_death_counts(latest, scaled_down):
    by_the_older_autoscaler = {"DeathReason": 1, "DeathReasonMessage": "Terminated by autoscaler."}
    table = [row("0", "a", alive=False), row("1", "a", alive=False) | by_the_older_autoscaler]
    node = describe("a", name_nodes(table, {latest: 1.0})["a"])
    assert node.scaled_down == node.drained == scaled_down
