"""A real `fleetcheck serve`, and what it answers."""

import contextlib
import re
import signal
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli import Running
from tests.support.cluster import wait_until

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Served:
    def __init__(self, running):
        self.running = running
        self.url = wait_until(lambda: re.search(r"serving on (\S+)", running.stderr))[1]

    def get(self, path, method="GET"):
        try:
            with DIRECT.open(
                urllib.request.Request(self.url + path, method=method), timeout=30
            ) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def values(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"fleetcheck_{name}" and labels.items() <= sample.labels.items()
        ]

    def reload(self):
        """This also starts a round."""
        self.running.process.send_signal(signal.SIGHUP)

    def until(self, name, values, **labels):
        what = f"{name} {labels} {values}"
        wait_until(lambda: self.values(name, **labels) == values, 120, what, pause=0.25)


@contextlib.contextmanager
def serve(spec, *flags, every="200ms", env=None):
    with Running(
        "serve", spec, "--listen", "0", "--every", every, *flags, env=env, cwd=spec.parent
    ) as running:
        yield Served(running)
        running.process.terminate()
        assert running.finish().code == 0
