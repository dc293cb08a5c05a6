"""The shipped specs load, and their passive checks accept the machines that they describe."""

import pytest
import yaml

from tests.support.cli import fleetcheck
from tests.support.needs import ROOT
from tests.support.nvml import blackwell


@pytest.mark.parametrize("name", ["blackwell-4gpu", "bc250-comfyui"])
@pytest.mark.slow
def test_a_spec_accepts_its_machine(name, nvml, tree, tmp_path):
    if name == "bc250-comfyui":
        tree.bc250()
    else:
        nvml.install(*map(blackwell, range(4)))
    spec = yaml.safe_load((ROOT / f"deploy/specs/{name}.yaml").read_text())
    for entry in spec["checks"]:
        if entry["check"] in ("gpus", "gpu_health"):
            entry["sysfs"] = str(tree.path)
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    flags = ("--local", "--only", "gpus,gpu_health", "--json", "-")
    ran = fleetcheck("run", tmp_path / "spec.yaml", *flags, env={**nvml.env, "MODEL_PATH": "/m"})
    assert [result["status"] for result in ran.node()["results"]] == ["pass", "pass"]
