"""The three rules of a pass, over random specs, faults and flags."""

import random
import shlex
from collections import Counter

import pytest

from fleetcheck import UsageError
from fleetcheck.checks.observations import Fact, Finding, Skipped
from fleetcheck.coordinator.report.causes import causes
from fleetcheck.coordinator.report.model import PASSING
from fleetcheck.coordinator.report.recheck import recheck
from tests.support.fleets import MemoryFleet, audited, spec_of, speed

pytestmark = pytest.mark.slow

SEEDS = range(200)
LEVELS = ("quick", "standard", "deep")
KINDS = {
    "command": {"run": "true"},
    "digest": {"path": "/m"},
    "fit": {"path": "/m"},
    "gemm": {},
    "network": {},
}
# These show only next to other nodes, so one node of a fleet has them, and the rest are sound.
RELATIVE_FAULTS = ("differs", "slow")


class World:
    """A random spec, and a fleet with random faults that a test can repair."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.nodes = [f"n{number}" for number in range(chance.choice([1, 2, 3, 5, 8, 24]))]
        levels = sorted(chance.choices(range(3), k=chance.randint(1, 6)))
        self.names = [f"c{number}" for number in range(len(levels))]
        checks = [self._check(number, LEVELS[level]) for number, level in enumerate(levels)]
        rules = {key: chance.choice(["warn", "fail"]) for key in ("drift", "outliers")}
        self.spec = spec_of(*checks, compare=rules, min_passing=chance.choice(["all", "1", "50%"]))
        self.entries = {entry.name: entry for entry in self.spec.groups[0].entries}
        self.has_reference = chance.random() < 0.5
        self.faults = {}
        for name in chance.choices(self.names, k=chance.randint(0, 3)):
            fault = chance.choice(["fail", "fail", "error", "skip", *RELATIVE_FAULTS])
            everywhere = fault not in RELATIVE_FAULTS and chance.random() < 0.2
            odd_one = self.nodes[seed % len(self.nodes)]
            node = odd_one if fault in RELATIVE_FAULTS else chance.choice(self.nodes)
            self.faults |= {(n, name): fault for n in (self.nodes if everywhere else [node])}

    def _check(self, number, level):
        kind = self.random.choice(list(KINDS))
        check = {"check": kind, "name": self.names[number], "level": level, **KINDS[kind]}
        check["needs"] = [name for name in self.names[:number] if self.random.random() < 0.35]
        if self.random.random() < 0.1:
            check["severity"] = "warn"
        return check | {"allow_skip": self.random.random() < 0.3}

    def observe(self, node, entry):
        fault = self.faults.get((node, entry.name))
        if fault == "skip":
            return [Skipped("it does not apply")]
        if fault in ("fail", "error"):
            return [Finding(f"{entry.kind}.broken", severity=fault, message="it is broken")]
        value = "odd" if fault == "differs" else "usual"
        if entry.kind == "digest":
            return [Fact("fingerprint", value), Fact("has_reference", self.has_reference)]
        if entry.kind == "command":
            return [Fact("driver", value)]
        return [speed(50 if fault == "slow" else 100)] if entry.kind == "gemm" else []

    def some(self, items):
        return self.random.sample(items, self.random.randint(1, len(items)))

    def flags(self):
        excluded = f"!{self.random.choice(self.nodes)}"
        return {
            "level": self.random.choice([None, None, *LEVELS]),
            "only": self.random.choice([None, self.some([*self.names, *KINDS])]),
            "nodes": self.random.choice([None, None, self.some(self.nodes), [excluded]]),
        }

    def run(self, **flags):
        """None if the command would exit 2."""
        self.fleet = MemoryFleet(self.spec.groups[0], self.nodes, self.observe)
        try:
            return audited(self.spec, self.fleet, **flags)
        except UsageError:
            return None

    def run_command(self, command):
        words = shlex.split(command)[3:]
        return self.run(**{k[2:]: v for k, v in zip(words[::2], words[1::2], strict=True)})


def results_of(report):
    return {(node.name, r.name): r for node in report.nodes for r in node.results}


def test_what_was_asked_for_ran_or_is_named_as_not_run():
    seen = Counter()
    for seed in SEEDS:
        world = World(seed)
        flags = world.flags()
        if not (report := world.run(**flags)):
            continue
        sent = {(node, task.name) for node, task in world.fleet.ran}
        ran = {
            (node, task.name)
            for node, task in world.fleet.ran
            if world.faults.get((node, task.name)) != "skip"
            and (task.role or not world.entries[task.name].check.paired)
        }
        results, text = results_of(report), str(report)
        for (node, name), result in results.items():
            assert result.status not in PASSING or (node, name) in ran, seed
            if (node, name) in sent - ran and not world.entries[name].allow_skip:
                seen["a skip that is not allowed"] += 1
                assert node not in report.passing_nodes, seed
        for word in flags["only"] or ():
            names = {name for name, entry in world.entries.items() if word in (name, entry.kind)}
            if not any(key in ran and key[1] in names for key in results):
                seen["a word that did not run"] += 1
                not_run = text.split("\n")[0].partition("not run: ")[2].partition(";")[0]
                assert word in not_run.split(","), seed
        for node in report.passing_nodes:
            asked = flags["only"] or world.names
            own = [world.entries[name] for n, name in ran if n == node]
            # A node may be allowed to skip what was asked, if another node ran it.
            skipped = {r.name for (n, _), r in results.items() if n == node and not r.ran}
            own += [world.entries[name] for _, name in ran if name in skipped]
            assert any(entry.name in asked or entry.kind in asked for entry in own), seed
        excluded = [pattern[1:] for pattern in flags["nodes"] or () if pattern[0] == "!"]
        assert all(node not in excluded for node, _ in sent), seed
    assert len(seen) == 2
    assert min(seen.values()) >= 10


def test_narrowing_to_a_faulty_node_and_check_never_passes():
    seen = Counter()
    for seed in SEEDS:
        world = World(seed)
        bad = [
            (node, name, result)
            for (node, name), result in results_of(world.run()).items()
            if result.status in ("fail", "error") or result.blocked_by
        ]
        for node, name, result in world.random.sample(bad, min(len(bad), 3)):
            seen.update(finding.code for finding in result.findings)
            others = [f"!{other}" for other in world.nodes if other != node]
            some_excluded = [node, *world.some(others)] if others else [node]
            more_named = [node, *world.some(world.nodes)]
            for nodes in ([node], others or [node], some_excluded, more_named):
                only = world.random.choice([[name], [name, *world.some(world.names)], None])
                report = world.run(nodes=nodes, only=only)
                assert not report.passed, (seed, nodes, only)
    assert seen.keys() >= {"fleet.drift", "fleet.outlier", "fleet.no_peers", "network.broken"}


class UnevenFleet:
    """Several nodes share a relative fault, some are busy, and the hardware may be mixed."""

    def __init__(self, seed, fault):
        self.random = chance = random.Random(seed)
        check = {"check": "digest", "path": "/m"} if fault == "differs" else {"check": "gemm"}
        self.fault, self.spec = fault, spec_of(check, compare={"outliers": "fail"})
        self.nodes = nodes = [f"n{number:02}" for number in range(chance.choice([3, 5, 9, 16]))]
        # A fault that every peer shares stays hidden, as the manual says.
        self.faulty = chance.sample(nodes, min(chance.randint(1, 3), len(nodes) // 2))
        self.busy = chance.sample(nodes, chance.choice([0, 0, len(nodes) // 2]))
        models = chance.choice(["A", "AB"]) if fault == "slow" else "A"
        self.hardware = {node: chance.choice(models) for node in nodes}

    def observe(self, node, _):
        if node in self.busy:
            return [Finding("device.busy", severity="error", message="it is busy")]
        if self.fault == "differs":
            return [Fact("fingerprint", node in self.faulty), Fact("has_reference", False)]
        return [speed(50 if node in self.faulty else 100, hardware=self.hardware[node])]

    def run(self, nodes=None):
        fleet = MemoryFleet(self.spec.groups[0], self.nodes, self.observe)
        return audited(self.spec, fleet, nodes=nodes)


@pytest.mark.parametrize("fault", RELATIVE_FAULTS)
def test_a_named_node_gets_the_verdict_of_the_full_run(fault):
    seen = Counter()
    for seed in SEEDS:
        fleet = UnevenFleet(seed, fault)
        statuses = {node.name: node.status for node in fleet.run().nodes}
        for node in (fleet.faulty[0], fleet.random.choice(fleet.nodes)):
            seen[statuses[node]] += 1
            passes = statuses[node] in PASSING
            # A few peers may show a fault that is too common to stand out in the whole fleet.
            if not (passes and node in fleet.faulty):
                assert fleet.run([node]).passed == passes, (seed, node)
        node = fleet.faulty[0]
        if fault == "differs" and statuses[node] == "fail":
            others = [f"!{other}" for other in fleet.nodes if other != node]
            assert not fleet.run([node, *fleet.random.sample(others, 2)]).passed, seed
    assert min(seen["pass"], seen["fail"]) >= 50


def test_a_recheck_passes_only_if_the_full_run_would():
    seen = Counter()
    for seed in SEEDS:
        world = World(seed)
        flags = world.flags() if seed % 2 else {}
        if not (report := world.run(**flags)):
            continue
        faults, before = world.faults, results_of(report)
        for cause in (c for c in causes(report) if c.severity != "warn" and c.checks):
            had_it = {
                key
                for key, r in before.items()
                if any((f.code, f.severity) == (cause.code, cause.severity) for f in r.findings)
            }
            covered = set(had_it)
            for node, name in before:
                needs = world.entries[name].needs
                if before[node, name].status == "skip" and covered & {(node, n) for n in needs}:
                    covered.add((node, name))
            # Repair nothing, only the cause, or a random part.
            for repaired in ((), had_it, world.some([*faults, None])):
                world.faults = {key: fault for key, fault in faults.items() if key not in repaired}
                again = world.run_command(recheck(report, cause))
                seen[again.passed] += 1
                if again.passed:
                    full = results_of(world.run(**flags))
                    assert all(full[key].status not in ("fail", "error") for key in covered), seed
                    assert not any(full[key].blocked_by for key in covered), seed
    assert min(seen[True], seen[False]) >= 100


def test_a_recheck_passes_once_everything_is_repaired():
    for seed in SEEDS:
        world = World(seed)
        report, world.faults = world.run(), {}
        if len(world.run().passing_nodes) == len(world.nodes):
            for command in (recheck(report, c) for c in causes(report) if c.severity != "warn"):
                assert not command or world.run_command(command).passed, (seed, command)
