"""The `network` kind: the part that one node of a pair runs. The coordinator makes pairs."""

from __future__ import annotations

import os
import socket
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from fleetcheck.checks.base import CodeInfo, FactInfo, Host, Level
from fleetcheck.checks.gpu._workloads.all_reduce import NCCL_LOG, AllReduceCheck, bus_bandwidth
from fleetcheck.checks.gpu._workloads.supervisor import STAGES, Outcome
from fleetcheck.checks.gpu.network.interfaces import interface_of
from fleetcheck.checks.lib.devices.errors import is_crowded_out
from fleetcheck.checks.lib.devices.selection import DEVICE_CODES, Device
from fleetcheck.checks.lib.devices.workload import require_positive
from fleetcheck.checks.observations import (
    Fact,
    Finding,
    FindingError,
    Measurement,
    Observation,
    Skipped,
    Step,
    Summary,
)
from fleetcheck.checks.units import Seconds, Unit, show

_ROUTES_HINT = "check the routes and firewalls between the nodes: any TCP port may be used"
_LINK_HINT = f"check the link, its MTU and NCCL_SOCKET_IFNAME; {NCCL_LOG}"


@dataclass(frozen=True, kw_only=True)
class Network(AllReduceCheck):
    """An all-reduce between pairs of nodes finishes with the right sums. Measures its speed.

    Each node uses its first GPU, or the one that `device` names. A node without a
    partner skips it.
    """

    kind = "network"
    level = Level.DEEP
    paired = True
    facts = {"rendezvous": FactInfo("Where this node waited for its partner.", drift="ignore")}
    measurements = {"bus_bandwidth": "Bytes a second as nccl-tests defines it."}
    codes = {
        **DEVICE_CODES,
        "network.unreachable": CodeInfo(
            "The nodes could not reach each other.", "inspect_hardware"
        ),
        "network.hang": CodeInfo(
            "The nodes connected, but the all-reduce does not finish.", "inspect_hardware"
        ),
        "network.wrong_result": CodeInfo("The sums are wrong.", "inspect_hardware"),
        "network.failed": CodeInfo(
            "The all-reduce raised an error, or its process died.", "fix_software"
        ),
        "network.not_started": CodeInfo(
            "This node could not start, or only one of the two uses a GPU.", "fix_software"
        ),
    }

    meet_within: Seconds = 120.0
    """How long to wait for the partner, which has to start torch first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(meet_within=self.meet_within)

    def default_timeout(self) -> float:
        return self.max_attempt_seconds + self.meet_within + 120

    def stage_timeout(self, stage: str) -> float:
        return self.meet_within if stage == "meet" else super().stage_timeout(stage)

    def run(self, host: Host) -> Iterator[Observation]:
        if not host.role:
            yield Skipped("there is no other node to pair with")
            return
        devices = yield from self.devices(host)
        if not devices:
            return
        partner = host.role["partner"]
        run_rank = self._wait_for_partner if host.role["rank"] == 0 else self._connect_to_partner
        outcome = yield from run_rank(host, devices[0])
        if outcome.end != "done":
            yield self._failure(outcome, partner)
            return
        speed, unit = bus_bandwidth(outcome.size, outcome.seconds, 2), Unit.BYTES_PER_SECOND
        yield Measurement("bus_bandwidth", speed, unit, "higher", hardware=devices[0].hardware)
        yield Summary(f"{show(speed, unit)} with {partner}, from {devices[0].subject}")

    def _wait_for_partner(
        self, host: Host, device: Device
    ) -> Generator[Observation, None, Outcome]:
        # torch's own socket would listen on every interface, and its port would be known late.
        with _listen(host.address) as listener:
            address, port = listener.getsockname()[:2]
            bracketed = f"[{address}]" if ":" in address else address
            yield Fact("rendezvous", f"{bracketed}:{port}")
            store = {"address": address, "port": port, "listener": listener.fileno()}
            return (yield from self._all_reduce(host, device, store, address))

    def _connect_to_partner(
        self, host: Host, device: Device
    ) -> Generator[Observation, None, Outcome]:
        rendezvous = host.role["rendezvous"]
        address, _, port = rendezvous.rpartition(":")
        store = {"address": address.strip("[]"), "port": int(port)}
        yield Step(f"connect to {host.role['partner']} at {rendezvous}")
        # torch would keep trying, and never say why it cannot connect.
        try:
            with socket.create_connection((store["address"], int(port)), self.hang_after) as probe:
                own_address = probe.getsockname()[0]
        except OSError as error:
            return Outcome("failed", "meet", 1, f"{rendezvous}: {error.strerror or error}")
        return (yield from self._all_reduce(host, device, store, own_address))

    def _all_reduce(
        self, host: Host, device: Device, store: dict[str, object], own_address: str
    ) -> Generator[Observation, None, Outcome]:
        # By default gloo uses the host name, which often resolves to loopback.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(own_address)
        return self.all_reduce(
            host,
            {host.role["rank"]: device},
            ranks=2,
            store=store,
            env={"GLOO_SOCKET_IFNAME": interface} if interface else {},
            title=f"all-reduce with {host.role['partner']}",
        )

    def _failure(self, outcome: Outcome, partner: str) -> Finding:
        subject, stage = f"link to {partner}", STAGES[outcome.stage]
        if outcome.end == "mismatch":
            hint = "put GPU nodes and CPU nodes in separate groups, or set `device: cpu`"
            return _not_started(subject, outcome.text, hint)
        if is_crowded_out(RuntimeError(outcome.text)):
            return _not_started(subject, outcome.text, "drain the node, or set a smaller `size`")
        if outcome.stage == "start":
            why = outcome.text or f"it took over {self.waited(outcome)}"
            return _not_started("torch", f"did not start: {why}", "see the `imports` check")
        if outcome.stage == "meet":
            why = outcome.text or f"no answer within {self.waited(outcome)}"
            code, message, hint = "unreachable", f"the nodes did not connect: {why}", _ROUTES_HINT
        elif outcome.end == "hang":
            waited = self.waited(outcome)
            code, message, hint = "hang", f"no progress for {waited} in {stage}", _LINK_HINT
        elif outcome.end == "wrong":
            hint = "run `transfer` and `memory` on both nodes, and check their adapters' counters"
            code, message = "wrong_result", f"after an all-reduce, {outcome.text}"
        else:
            code, message, hint = "failed", f"failed in {stage}: {outcome.text}", _LINK_HINT
        return Finding(f"network.{code}", subject=subject, message=message, hint=hint)


def _listen(address: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, 0), family=family)
    except OSError as error:
        message = f"this node cannot listen there: {error.strerror or error}"
        hint = "start Ray with a --node-ip-address that is one of the node's own"
        raise FindingError(_not_started(address, message, hint)) from None


def _not_started(subject: str, message: str, hint: str) -> Finding:
    return Finding(
        "network.not_started", severity="error", subject=subject, message=message, hint=hint
    )
