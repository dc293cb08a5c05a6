"""What fleetcheck adds to Ray, and how soon it notices a fault.

Fan-out: one trivial check on 8 simulated nodes, against a bare Ray program that starts one pinned
actor a node and gets one reply. Both are whole processes, they take turns, and the best of 5
counts. Faults: seconds from the signal to the command's exit, in one run each.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import best_seconds, run_benchmark, show
from tests.support.cli import COMMAND, Running, write_spec
from tests.support.cluster import Cluster, wait_until

NODES = 8
BARE = """
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

@ray.remote(num_cpus=0)
class Actor:
    def reply(self):
        return 1

ray.init(log_to_driver=False)
actors = [Actor.options(scheduling_strategy=On(n["NodeID"], False)).remote() for n in ray.nodes()]
assert sum(ray.get([actor.reply.remote() for actor in actors])) == 8
"""


def fan_out(cluster, folder):
    spec = write_spec(folder, {"check": "command", "run": ["true"]}, expect=NODES)
    options = {"env": {**os.environ, **cluster.env}, "capture_output": True}
    ours, bare = best_seconds(
        lambda: subprocess.run([*COMMAND, "run", spec], check=True, **options),
        lambda: subprocess.run([sys.executable, "-c", BARE], check=True, **options),
    )
    detail = f"{ours:.2f} s against {bare:.2f} s"
    show(f"one check on {NODES} nodes / bare Ray", ours / bare, at_most=1.5, detail=detail)


def noticing(cluster, folder, name, number, what, target=15):
    node = cluster.nodes[name]
    stalls = {"check": "command", "run": 'touch "$NODE_DIR/started"; sleep 600'}
    spec = write_spec(folder, stalls)
    with Running("run", spec, "--nodes", name, env=cluster.env) as running:
        wait_until((node.folder / "started").exists)
        node.signal(number)
        began = time.perf_counter()
        assert running.finish().code == 3
    show(f"exit after {what}", time.perf_counter() - began, at_most=target, unit=" s")


def unreachable(cluster, folder):
    began = time.perf_counter()
    assert cluster.run(folder, {"check": "command", "run": "true"}).code == 3
    show("exit with a frozen head", time.perf_counter() - began, at_most=20, unit=" s")


def main():
    with Cluster() as simulated, tempfile.TemporaryDirectory() as scratch:
        for index in range(NODES):
            simulated.add(f"node-{index}")
        fan_out(simulated, Path(scratch))
        noticing(simulated, Path(scratch), "node-1", signal.SIGKILL, "a node is killed")
        noticing(simulated, Path(scratch), "node-2", signal.SIGSTOP, "a node freezes")
        noticing(simulated, Path(scratch), "node-0", signal.SIGSTOP, "the head freezes", 20)
        unreachable(simulated, Path(scratch))


if __name__ == "__main__":
    run_benchmark(main)
