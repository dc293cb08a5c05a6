"""For a machine with GPUs, idle and healthy: `pytest -m gpu`. No stand-in and no Ray."""

import pytest

from fleetcheck.checks.lib.devices.selection import torch_devices
from fleetcheck.checks.lib.hardware.inventory import read_inventory
from fleetcheck.checks.registry import builtin_kind
from tests.support.observing import observe

pytestmark = pytest.mark.gpu


@pytest.fixture
def inventory():
    found = read_inventory()
    if not (found.gpus or found.lost or found.missing):
        pytest.skip("this machine has no GPU")
    return found


def run(kind, **options):
    seen = observe(builtin_kind(kind)(**options))
    print(kind, seen.summary, *seen.measurements, *seen.findings, *seen.not_checked, sep="\n  ")
    return seen


def on_gpus(kind, **options):
    # This process keeps the contexts of earlier tests, which can look like someone else's.
    return run(kind, device="cuda", when_busy="share", **options)


@pytest.mark.parametrize("kind", ["gpus", "gpu_health", "kernel_log"])
def test_passive(inventory, kind):
    seen = run(kind)
    if seen.codes == ["kernel_log.unreadable"]:
        pytest.skip(seen.findings[0].message)
    assert seen.status in ("pass", "warn"), seen.findings


def test_each_of_torchs_devices_is_one_of_the_drivers(inventory):
    devices = torch_devices(inventory)
    assert devices
    assert all(device.gpu in inventory.gpus for device in devices)
    assert len({device.label for device in devices}) == len(devices)


def test_the_fingerprint_repeats(inventory):
    first, second = on_gpus("compute"), on_gpus("compute")
    assert first.status == "pass", first.findings
    assert first.facts["fingerprint"] == second.facts["fingerprint"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gemm", {}), ("memory", {}), ("transfer", {}), ("burn", {"duration": 10})],
)
def test_active(inventory, kind, options):
    seen = on_gpus(kind, **options)
    assert seen.status in ("pass", "warn"), seen.findings
    assert any(m.better and m.value > 0 and "gpu" in m.labels for m in seen.measurements)


def test_the_rarer_types(inventory):
    assert set(on_gpus("gemm", dtypes=("tf32", "fp8")).codes) <= {"gemm.unsupported"}


def test_a_wrong_value_on_the_gpu_is_caught(inventory, sabotage):
    import torch

    sabotage(torch, "mm", lambda out, *_: out.dtype == torch.float16 and out[9, 9].add_(64))
    assert set(on_gpus("gemm", dtypes=("fp16",)).codes) == {"gemm.wrong_result"}


def test_collective(inventory):
    seen = on_gpus("collective")
    if seen.status == "skip":
        pytest.skip(seen.summary)
    assert seen.status == "pass", seen.findings
    assert seen.value("bus_bandwidth") > 0
