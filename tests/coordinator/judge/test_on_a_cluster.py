"""Comparing, end to end on three Ray nodes."""

import json

from tests.support.cli import codes


def reporting(folder, name, runs, **keys):
    """A check that prints each node's next answer from `runs`, and counts how often it ran."""
    for node, answers in runs.items():
        (folder / f"{name}.{node}").write_text("".join(f"{json.dumps(a)}\n" for a in answers))
    file = f"{folder}/{name}.$NODE_NAME"
    script = f'echo >> {file}.runs; sed -n "$(wc -l < {file}.runs)p" {file}'
    return {"check": "command", "name": name, "run": script, "json": True, **keys}


def speeds(*values):
    figure = {"name": "speed", "unit": "number", "better": "higher"}
    return [{"measurements": [{**figure, "value": value}]} for value in values]


def times_run(folder, name):
    return {f.name.split(".")[1]: f.read_text().count("\n") for f in folder.glob(f"{name}.*.runs")}


def test_drift_outliers_a_baseline_and_diff(cluster, tmp_path):
    runs = dict.fromkeys(cluster.nodes, speeds(100, 80, 80))
    checks = reporting(tmp_path, "each", runs), reporting(tmp_path, "shared", runs, once=True)

    # Drift and a slow node are reported. A node that is slow only once is not.
    drivers = {"head": "580", "gpu-1": "570", "gpu-2": "580"}
    ran = cluster.run(
        tmp_path,
        reporting(tmp_path, "host", {n: [{"facts": {"driver": v}}] for n, v in drivers.items()}),
        reporting(
            tmp_path, "slow", {"head": speeds(99), "gpu-1": speeds(99), "gpu-2": speeds(70, 72)}
        ),
        reporting(
            tmp_path, "blip", {"head": speeds(50, 99), "gpu-1": speeds(99), "gpu-2": speeds(99)}
        ),
        *checks,
        compare={"outliers": "fail"},
    )
    assert ran.code == 1
    assert [ran.node(name)["status"] for name in drivers] == ["pass", "warn", "fail"]
    assert "2 nodes have driver 580, gpu-1 has 570" in ran.stderr
    assert codes(ran.result("slow", "gpu-2")) == ["fleet.outlier"]
    assert times_run(tmp_path, "slow") == {"head": 1, "gpu-1": 1, "gpu-2": 2}
    assert times_run(tmp_path, "blip") == {"head": 2, "gpu-1": 1, "gpu-2": 1}

    # With that run as the baseline, a whole fleet that has slowed is caught.
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    good.write_text(ran.stdout)
    ran = cluster.run(tmp_path, *checks, flags=["--baseline", good])
    assert ran.code == 1
    for node in cluster.nodes:
        assert codes(ran.result("each", node)) == codes(ran.result("shared", node))
        assert codes(ran.result("each", node)) == ["fleet.regression"]
    assert list(times_run(tmp_path, "shared").values()) == [3]
    assert f"--baseline {good} --nodes gpu-1,gpu-2,head --only each,shared" in ran.stderr
    bad.write_text(ran.stdout)
    changed = cluster.fleetcheck("diff", good, bad, "--exit-code")
    assert changed.code == 1
    assert (
        "each.speed: 100 -> 80 (20% down, medians, WORSE)  [gpu-1, gpu-2, head]" in changed.stdout
    )
