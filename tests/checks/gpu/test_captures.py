"""Real machines' values, with the facts that their SOURCES.md states."""

import pytest

from fleetcheck.checks.gpu.gpu_health import GpuHealth
from fleetcheck.checks.gpu.gpus import Gpus
from fleetcheck.checks.gpu.kernel_log.check import KernelLog
from fleetcheck.checks.gpu.transfer.pcie_link import read_link
from fleetcheck.checks.lib.hardware.inventory import read_inventory
from tests.support.needs import shared
from tests.support.nvidia_smi import install_capture
from tests.support.observing import observe

# Capture: part of the name, MiB, driver, architecture, ECC.
NVIDIA = {
    "a100-sxm4-v12.xml": ("A100-SXM4-80GB", 81920, "535.54.03", None, True),
    "a10g.xml": ("A10G", 23028, "515.105.01", None, True),
    "tesla-t4.xml": ("Tesla T4", 15360, "515.105.01", None, True),
    "gtx-1070-ti.xml": ("GTX 1070 Ti", 4096, None, None, None),
    "gtx-1660-ti.xml": ("Graphics Device", 5912, "418.43", None, None),
    "rtx-3060-v12.xml": ("RTX 3060", 12288, "570.124.04", None, None),
    "rtx-3080-v13.xml": ("RTX 3080", 10240, "595.58.03", None, None),
    "rtx-4000-sff-ada-v13.xml": ("RTX 4000 SFF Ada", 20475, "595.84", None, False),
    **{
        f"text/{folder}/{state}.q.txt": facts
        for state in ("idle", "load")
        for folder, facts in {
            "rtx-2080-super": ("RTX 2080 SUPER", 8192, "595.71.05", "sm_75", None),
            "rtx-4080-super": ("RTX 4080 SUPER", 16376, "595.71.05", "sm_89", None),
            "h100": ("H100", 81559, "590.48.01", "sm_90", True),
            "h100-mig": ("H100", 81559, "590.48.01", "sm_90", True),
        }.items()
    },
}
# Tree: GPUs, PCI device, architecture, memory, link.
AMD = {
    "mi210-x8": (8, "740f", "gfx90a", None, None),
    "mi300x-cpx": (8, "74a1", "gfx942", None, None),
    "vega10-old-kernel": (2, "6860", None, 17163091968, None),
    "strixpoint": (1, "150e", "gfx1150", 16441004032, None),
    "vangogh": (1, "163f", "gfx1033", 8589934592, None),
    "rx6600": (1, "73ff", None, None, "Gen3 x8"),
    "rx6900xt": (1, "73bf", None, 17163091968, "Gen4 x16"),
    "rx7900xtx": (1, "744c", None, None, "Gen4 x16"),
    "rx9070xt": (1, "7550", None, None, "Gen4 x16"),
    "vega-procfs": (1, "687f", None, 8573157376, "Gen3 x16"),
}


def nvidia(nvml, tree, capture):
    install_capture(nvml, shared(f"captures/nvidia-smi/{capture}"))
    return observe(Gpus(sysfs=tree.path, count=1)), observe(GpuHealth(sysfs=tree.path))


def amd(name):
    sysfs = shared(f"captures/amdgpu-sysfs/{name}/sys")
    return observe(Gpus(sysfs=sysfs)), observe(GpuHealth(sysfs=sysfs))


def log(name, since="all"):
    return observe(KernelLog(path=shared(f"captures/kernel-log/{name}.log"), since=since))


@pytest.mark.parametrize("capture", NVIDIA)
def test_every_nvidia_capture_is_healthy(nvml, tree, capture):
    name, mebibytes, driver, arch, ecc = NVIDIA[capture]
    gpus, health = nvidia(nvml, tree, capture)
    assert (gpus.findings, health.findings) == ([], [])
    (gpu,) = gpus.facts["gpus"]
    assert name in gpu["name"]
    assert (gpu["memory_bytes"], gpu["arch"]) == (mebibytes << 20, arch)
    assert (gpus.facts["driver"], health.facts["ecc"]) == (driver, [ecc])
    assert 0 < health.value("temperature") < 100


def test_mig_instances_are_not_gpus(nvml, tree):
    assert nvidia(nvml, tree, "a100-sxm4-v12.xml")[0].facts["partitions"] == {"0": 4}


def test_an_h100s_readings(nvml, tree):
    _, health = nvidia(nvml, tree, "text/h100/idle.q.txt")
    names = ("nvlinks_up", "pcie_replays", "temperature_margin", "uncorrected_errors")
    assert [health.value(name) for name in names] == [18, 9, 46, 0]


@pytest.mark.parametrize("name", AMD)
def test_every_amd_tree_is_healthy(nvml, name):
    count, device, arch, memory, link = AMD[name]
    gpus, health = amd(name)
    assert (gpus.findings, health.findings) == ([], [])
    each = {"vendor": "amd", "name": f"AMD 1002:{device}", "arch": arch, "memory_bytes": memory}
    assert gpus.facts["gpus"] == [{"index": index, **each} for index in range(count)]
    state = read_link(read_inventory(shared(f"captures/amdgpu-sysfs/{name}/sys")).gpus[0])
    assert (state and str(state.best)) == link


def test_sixty_three_kfd_nodes_are_eight_gpus(nvml):
    assert sorted(amd("mi300x-cpx")[0].facts["partitions"].values()) == [7, *[8] * 7]


def test_amd_sensors(nvml):
    _, health = amd("rx7900xtx")
    degrees = [health.value("temperature", sensor=name) for name in ("edge", "junction", "mem")]
    assert (degrees, health.value("power")) == ([53, 61, 68], 68)


def test_five_gsp_timeouts_that_have_aged_out():
    found = log("xid119-gsp-timeout.dmesg-T").finding("kernel_log.xid")
    assert (found.subject, found.severity) == ("GPU 0000:9b:00.0", "fail")
    assert found.message.startswith("Xid 119 (GSP firmware timeout), 5 times")
    assert log("xid119-gsp-timeout.dmesg-T", since=7200).status == "pass"


def test_fatal_nvlink_errors_and_their_recovery_actions():
    seen = log("excerpt-xid149-154.dmesg")
    assert seen.value("faults", severity="fail") == 9
    assert {f.subject[4:8] for f in seen.findings} == {"0008", "0009", "0018", "0019"}


def test_every_form_of_falling_off_the_bus():
    seen = log("excerpt-xid79-forms")
    assert seen.codes == ["kernel_log.fallen_off_bus"] * 4
    assert [f.subject[9:11] for f in seen.findings] == ["05", "01", "29", "18"]


@pytest.mark.parametrize("name", ["nvswitch.kmsg", "peermem.kmsg", "nccl-segfault.dmesg-iso"])
def test_logs_without_a_gpu_fault(name):
    assert log(f"no-xid-{name}").status == "pass"
