"""Each fault ends the audit, never passes, keeps finished results and leaves nothing behind."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.cli import Running, codes, write_spec
from tests.support.cluster import Cluster, is_running, wait_until
from tests.support.kinds import own_kind
from tests.support.needs import program

FIRST = {"check": "command", "name": "first", "run": "true"}
# Notes its process id, then waits; on the head, only until `go` appears in the working folder.
STALLS = {
    "check": "command",
    "name": "stalls",
    "needs": ["first"],
    "run": 'echo $$ > "$NODE_DIR/pid"; until [ $NODE_NAME = head -a -e go ]; do sleep 0.1; done',
}


def audit(cluster, folder, *checks, **keys):
    for node in cluster.nodes.values():
        (node.folder / "pid").unlink(missing_ok=True)
    spec = write_spec(folder, *checks, **keys)
    return Running("run", spec, "--json", "-", env=cluster.env, cwd=folder, prefix=cluster.prefix)


def stalled(*nodes):
    files = [node.folder / "pid" for node in nodes]
    return [int(wait_until(lambda f=file: f.exists() and f.read_text())) for file in files]


def all_end(pids):
    wait_until(lambda: not any(map(is_running, pids)), 60, "the processes to end")


def test_nodes_killed_frozen_and_cut_off_mid_check(tmp_path, namespace):
    nft = program("nft")
    with Cluster(prefix=namespace) as cluster:
        head = cluster.add("head")
        killed, frozen = cluster.add("killed"), cluster.add("frozen")
        cut_off = cluster.add("cut-off", host="127.0.0.3")
        with audit(cluster, tmp_path, FIRST, STALLS) as running:
            pids = stalled(head, killed, frozen, cut_off)
            (raylet,) = [process for process in killed.processes() if process.name() == "raylet"]
            raylet.kill()
            asleep = frozen.processes()
            frozen.signal(signal.SIGSTOP, asleep)
            chain = "type filter hook input priority 0; ip daddr 127.0.0.3 drop;"
            rules = f"table ip cut {{ chain in {{ {chain} }}; }}"
            subprocess.run([*namespace, nft, rules], check=True)
            (tmp_path / "go").touch()
            ran = running.finish()
        assert (ran.code, ran.node("head")["status"]) == (3, "pass")
        for name in ("killed", "frozen", "cut-off"):
            assert (ran.node(name)["status"], codes(ran.node(name))) == ("error", ["node.lost"])
            assert ran.result("first", name)["status"] == "pass"
            assert codes(ran.result("stalls", name)) == ["node.lost"]

        # A node that is already frozen when the audit starts is noticed too.
        with audit(cluster, tmp_path, FIRST, select={"nodes": ["head", "frozen"]}) as running:
            again = running.finish()
        assert (again.code, again.node("frozen")["status"]) == (3, "error")
        frozen.signal(signal.SIGCONT, asleep)
        all_end(pids)


def test_another_node_takes_over_a_once_check_and_then_the_head_is_lost(tmp_path):
    with Cluster() as cluster:
        head = cluster.add("head")
        workers = {name: cluster.add(name) for name in "ab"}
        claim = (
            f"if mkdir {tmp_path}/claim; then echo $NODE_NAME > {tmp_path}/runner; sleep 600; fi"
        )
        once = {"check": "command", "run": claim, "once": True}
        with audit(cluster, tmp_path, once, select={"head": False}, min_passing=1) as running:
            runner = tmp_path / "runner"
            workers.pop(wait_until(lambda: runner.exists() and runner.read_text().strip())).kill()
            ran = running.finish()
        (survivor,) = workers.values()
        assert (ran.code, ran.result(node=survivor.name)["ran_on"]) == (0, survivor.name)

        with audit(cluster, tmp_path, FIRST, STALLS, select={"nodes": [survivor.name]}) as running:
            pids = stalled(survivor)
            head.kill()
            ran = running.finish()
        assert (ran.code, ran.result("first")["status"]) == (3, "pass")
        assert "head" in ran.node()["findings"][0]["message"]
        all_end(pids)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_ending_the_coordinator_leaves_no_process_or_reservation(cluster, tmp_path, number):
    holder = own_kind(tmp_path, "UseGpus", started=tmp_path / "held", release=tmp_path / "never")
    groups = {
        "holds": {"select": {"nodes": ["gpu-1"]}, "checks": [{**holder, "needs": ["first"]}]},
        "stalls": {"select": {"nodes": ["gpu-2"]}, "checks": [STALLS]},
    }
    with audit(cluster, tmp_path, FIRST, groups=groups) as running:
        pids = stalled(cluster.nodes["gpu-2"])
        wait_until((tmp_path / "held").exists)
        pids += [child.pid for child in psutil.Process(running.process.pid).children()]
        on_node = cluster.nodes["gpu-1"].processes()
        pids += [p.pid for p in on_node if p.is_running() and "AgentActor" in " ".join(p.cmdline())]
        running.process.send_signal(number)
        ran = running.finish()
    if number == signal.SIGINT:
        assert (ran.code, ran.report["partial"]) == (3, True)
        assert ran.result("first", "gpu-2")["status"] == "pass"
    all_end(pids)
    free = "import ray, time; ray.init()\n"
    free += "while ray.available_resources().get('GPU') != 2: time.sleep(0.1)"
    subprocess.run([sys.executable, "-c", free], env=cluster.env, check=True, timeout=90)
