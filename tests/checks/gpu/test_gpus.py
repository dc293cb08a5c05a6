from pathlib import Path

import pytest

from fleetcheck.checks.gpu.gpus import Gpus
from tests.support.cli import codes, run_local
from tests.support.nvml import GIB, blackwell, memory
from tests.support.observing import observe


@pytest.fixture
def look(nvml, tree):
    return lambda **options: observe(Gpus(sysfs=tree.path, **options))


@pytest.fixture
def server(nvml, tree):
    nvml.install(*map(blackwell, range(4)))
    for bus in range(0xA1, 0xA5):
        tree.pci(f"0000:{bus:x}:00.0", driver="nvidia")
        tree.pci(f"0000:{bus:x}:00.1", "10de:22e8", "snd_hda_intel", pci_class="0x040300")
    tree.pci("0000:02:00.0", "1a03:2000", "ast", pci_class="0x030000")


def test_a_server_that_is_as_asked(server, look):
    seen = look(count=4, arch=("sm_120",), min_memory=90 * GIB, driver=">=570", model="rtx pro")
    assert seen.status == "pass"
    assert seen.facts["gpus"][3] == {
        "index": 3,
        "vendor": "nvidia",
        "name": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "arch": "sm_120",
        "memory_bytes": 97887 << 20,
    }
    assert seen.summary.startswith("4 x NVIDIA RTX PRO 6000")


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        ({"count": 8}, "count", "expected 8 GPUs, found 4"),
        ({"count": 2}, "count", "expected 2 GPUs, found 4"),
        ({"vendor": "amd"}, "count", "expected 1 amd GPU, found 0"),
        ({"arch": ("sm_90", "sm_100")}, "arch", "expected sm_90 or sm_100, found sm_120"),
        ({"min_memory": 96 * GIB}, "memory", "96 GiB of memory, found 95.59 GiB"),
        ({"model": "H100"}, "model", "'H100'"),
        ({"driver": "58"}, "driver", "expected 58, found 580.95.05"),
        ({"driver": "<580"}, "driver", "580.95.05"),
        ({"mig": True}, "mig", "expected MIG on"),
    ],
)
def test_each_expectation_can_fail(server, look, options, code, said):
    seen = look(**options)
    assert (seen.status, set(seen.codes)) == ("fail", {f"gpus.{code}"})
    assert said in seen.findings[0].message


@pytest.mark.parametrize("driver", ["580", "580.95", "580.95.05", ">=570,<590"])
def test_driver_takes_a_start_or_a_range(server, look, driver):
    assert look(driver=driver).status == "pass"


@pytest.mark.parametrize("options", [{"count": 0}, {"driver": "newest"}])
def test_options_that_mean_nothing_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Gpus(**options)


def test_too_little_free_memory_names_who_holds_it(server, nvml, tree, look):
    nvml.answer(
        2, {"MemoryInfo_v2": memory(96 * GIB, 80 * GIB), "ComputeProcesses": (77, 80 * GIB)}
    )
    tree.write(tree.root, {"proc/77/comm": "vllm"})
    assert look().status == "pass"
    found = look(min_free=50 * GIB).finding("gpus.in_use")
    assert found.subject == "GPU 2 (0000:a3:00.0)"
    assert "held by vllm (pid 77, 80 GiB)" in found.message


def test_mig_without_an_instance_warns_unless_they_cannot_be_listed(server, nvml, look):
    nvml.answer(1, {"MigMode": (1, 1), "MaxMigDeviceCount": 4})
    assert (look().status, look().codes) == ("warn", ["gpus.mig"])
    nvml.answer(1, {"MigDevice.0": "!4"})
    assert look().status == "pass"


def test_no_gpu_fails_unless_it_may_be_skipped(look):
    assert (look().codes, look().facts) == (["gpus.none"], {"gpus": []})
    skipped = look(when_absent="skip")
    assert (skipped.status, skipped.summary) == ("skip", "this node has no NVIDIA or AMD GPU")


@pytest.mark.parametrize(
    ("device", "said"),
    [
        ({}, "no driver has claimed it"),
        ({"driver": "nouveau"}, "nouveau has claimed it"),
        ({"driver": "nvidia"}, "nvidia does not show it"),
        ({"driver": "nvidia", "config": b"\xff" * 64}, "no longer answers"),
        ({"pci_id": "1002:74a1", "pci_class": "0x120000"}, "no driver has claimed it"),
    ],
)
def test_a_gpu_that_only_the_bus_shows_is_never_skipped(tree, look, device, said):
    tree.pci("0000:41:00.0", **device)
    seen = look(when_absent="skip")
    assert (seen.status, seen.codes) == ("fail", ["gpus.missing"])
    assert said in seen.findings[0].message


def test_a_fifth_card_can_be_ignored_or_passed_through(server, tree, look):
    tree.pci("0000:41:00.0")
    tree.pci("0000:42:00.0", driver="vfio-pci")
    assert look().finding("gpus.missing").subject == "GPU 0000:41:00.0"
    seen = look(ignore=("0000:41:00.0",), count=4)
    assert seen.status == "pass"
    assert "vfio-pci" in seen.not_checked[0].reason


def test_a_container_with_some_of_the_gpus_is_healthy(server, nvml, tree, look):
    nvml.install(blackwell(0))
    tree.write(tree.root, {".dockerenv": "", "dev/nvidia0": ""})
    seen = look(count=1)
    assert (seen.status, len(seen.not_checked)) == ("pass", 3)
    # It was given a second one, which the driver does not show.
    tree.write(tree.root, {"dev/nvidia1": ""})
    assert "gpus.missing" in look().codes


def test_a_container_that_only_its_environment_shows(server, nvml, tree, look, monkeypatch):
    nvml.install(blackwell(0), blackwell(1))
    tree.write(tree.root, {"dev/nvidia0": "", "dev/nvidia1": ""})
    monkeypatch.setattr("fleetcheck.checks.lib.hardware.machine.SYSFS", tree.path)
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "0,1")
    assert look(count=2).status == "pass"


def test_a_gpu_that_kfd_keeps_from_this_cgroup_is_left_out(tree, look, monkeypatch):
    tree.amd("0000:03:00.0")
    tree.amd("0000:04:00.0")
    real_open = Path.open

    def refusing(path, *arguments, **options):
        if path.match("nodes/2/properties"):
            raise PermissionError
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refusing)
    seen = look(count=1)
    assert (seen.status, seen.not_checked[0].subject) == ("pass", "GPU 0000:04:00.0")


def test_a_lost_gpu_does_not_hide_the_others(server, nvml, look):
    nvml.answer(1, {"Everything": "!15"})
    seen = look(count=4)
    assert seen.finding("gpus.lost").subject == "GPU 1"
    assert seen.finding("gpus.missing").subject == "GPU 0000:a2:00.0"
    assert [gpu["index"] for gpu in seen.facts["gpus"]] == [0, 2, 3]


def test_a_driver_upgraded_under_the_running_kernel(server, nvml, look):
    nvml.answer("", {"Init": "!18"})
    seen = look(when_absent="skip")
    assert (seen.status, seen.codes) == ("fail", ["gpus.driver_broken"])
    assert "reboot" in seen.findings[0].hint


def test_the_cpus_own_gpu_is_listed_but_not_counted(server, tree, look):
    tree.amd("0000:7a:00.0", "1002:164e", 100306, mem_info_vram_total=GIB // 2, pp_dpm_pcie="")
    seen = look(count=4, arch=("sm_120",), min_memory=90 * GIB)
    assert (seen.status, len(seen.facts["gpus"])) == ("pass", 5)
    assert look(vendor="amd", count=1, arch=("gfx1036",)).status == "pass"


def test_a_bc250_counts_its_gtt(tree, look):
    tree.bc250()
    seen = look(count=1, arch=("gfx1013",), min_memory=7 * GIB)
    assert (seen.status, seen.summary) == ("pass", "1 x AMD BC-250 (gfx1013, 7.4 GiB)")
    assert "GTT" in look(min_memory=12 * GIB).finding("gpus.memory").hint


def test_a_discrete_card_does_not_count_its_gtt(tree, look):
    tree.amd()
    assert look().value("memory") == 24 * GIB


def test_what_the_driver_does_not_tell_is_never_green(tree, look):
    tree.amd(target=0, mem_info_vram_total="")
    assert look().status == "pass"
    seen = look(arch=("gfx900",), min_memory=GIB, min_free=GIB, driver="6")
    assert (seen.status, seen.codes) == ("error", ["gpus.unknown"] * 4)


def test_a_mistyped_sysfs_is_an_error(tmp_path):
    seen = observe(Gpus(sysfs=tmp_path / "sis", when_absent="skip"))
    assert (seen.status, seen.codes) == ("error", ["gpus.no_sysfs"])


@pytest.mark.slow
def test_through_the_command(server, nvml, tree, tmp_path):
    nvml.answer(3, {"RemappedRows": (0, 9, 0, 1)})
    log = tree.write(tmp_path, {"log": "NVRM: Xid (PCI:0000:a4:00): 63, pid=1"}) / "log"
    where = {"sysfs": str(tree.path), "ignore": "41:00.0"}
    ran = run_local(
        tmp_path,
        {"check": "gpus", "count": 4, "arch": "sm_120", "min_memory": "90GiB", **where},
        {"check": "gpu_health", **where},
        {"check": "kernel_log", "path": str(log), "since": "all", "fail_xids": 63},
        env=nvml.env,
    )
    assert (ran.code, ran.result("gpus")["status"]) == (1, "pass")
    assert codes(ran.result("gpu_health")) == ["gpu_health.repair_failed"]
    assert codes(ran.result("kernel_log")) == ["kernel_log.xid"]
