"""Runs both sides of a paired check in this process, over loopback."""

from concurrent.futures import ThreadPoolExecutor

from fleetcheck.checks.base import Host
from fleetcheck.checks.observations import Fact
from tests.support.observing import Observed, observe


def second_role(rendezvous):
    return {"rank": 1, "partner": "a", "rendezvous": rendezvous}


def meet(scratch, first, second, before_partner=str):
    seen = Observed([])
    with ThreadPoolExecutor(1) as pool:
        for one in first.run(Host(name="a", scratch=scratch, role={"rank": 0, "partner": "b"})):
            seen.observations.append(one)
            if isinstance(one, Fact) and one.name == "rendezvous":
                before_partner(one.value)
                other = pool.submit(observe, second, role=second_role(one.value))
        return seen, other.result()
