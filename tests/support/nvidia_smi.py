"""Turns a capture of `nvidia-smi -q`, as XML or text, into the stand-in library's answers."""

import re
from xml.etree import ElementTree

from tests.support.nvml import MIB

# For each value, how its path ends in the XML and in the text.
_PATHS = {
    "driver": "driver_version",
    "Name": "product_name",
    "UUID": "gpu/uuid|gpu_uuid",
    "VbiosVersion": "vbios_version",
    "PciInfo": "pci/pci_bus_id|pci/bus_id",
    "Temperature.0": "gpu_temp|gpu_current_temp",
    "TemperatureThreshold.1": "gpu_temp_slow_threshold|gpu_slowdown_temp",
    "MarginTemperature": "gpu_temp_tlimit|gpu_t_limit_temp",
    "PcieReplayCounter": "replay_counter|replays_since_reset",
    "CurrPcieLinkGeneration": "current_link_gen|pcie_generation/current",
    "MaxPcieLinkGeneration": "max_link_gen|pcie_generation/max",
    "CurrPcieLinkWidth": "current_link_width|link_width/current",
    "MaxPcieLinkWidth": "max_link_width|link_width/max",
    "RetiredPages.0": "multiple_single_bit_retirement/retired_count|single_bit_ecc",
    "RetiredPages.1": "double_bit_retirement/retired_count|double_bit_ecc",
    "RetiredPagesPendingStatus": "pending_retirement|pending_page_blacklist",
    "SramExceeded": "sram_threshold_exceeded",
    "Field.230": "gpu_recovery_action",
}
_TEXTS = ("driver", "Name", "UUID", "VbiosVersion", "PciInfo")
_WORDS = {"No": 0, "Yes": 1, "None": 0, "Disabled": 0, "Enabled": 1, "Not Active": 0, "Active": 1}
_WORDS |= {"Completed": 3, "Success": 0}
_REASONS = {
    "idle": 0x1,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
_ROWS = (
    "remapped_row_corr|remapped_rows/correctable_error",
    "remapped_row_unc|remapped_rows/uncorrectable_error",
    "remapped_row_pending|remapped_rows/pending",
    "remapped_row_failure|remapping_failure_occurred",
)


def _xml_rows(element, above=""):
    for child in element:
        yield f"{above}/{child.tag}", (child.text or "").strip()
        yield from _xml_rows(child, f"{above}/{child.tag}")


def _text_rows(text):
    above = {}
    for line in filter(str.strip, text.splitlines()):
        key, _, value = line.partition(" : ")
        depth = len(key) - len(key.lstrip())
        above = {d: name for d, name in above.items() if d < depth}
        above[depth] = (
            "gpu" if key.startswith("GPU 0") else re.sub(r"\W+", "_", key.strip().lower())
        )
        yield "/" + "/".join(above.values()), value.strip()


def _number(text):
    digits = re.match(r"-?\d+", text or "")
    return int(digits[0]) if digits else _WORDS.get(text)


class Capture:
    def __init__(self, path):
        xml = path.suffix == ".xml"
        rows = _xml_rows(ElementTree.parse(path).getroot()) if xml else _text_rows(path.read_text())
        self.rows, self.path = list(rows), path

    def all(self, ending):
        return [value for path, value in self.rows if re.search(f"/({ending})$", path)]

    def text(self, ending):
        return next(iter(self.all(ending)), None)

    def numbers(self, *endings):
        found = tuple(_number(self.text(ending)) for ending in endings)
        return None if None in found else found

    def answers(self):
        answers = {k: self.text(p) if k in _TEXTS else self.numbers(p) for k, p in _PATHS.items()}
        return {**answers, **self._memory(), **self._health(), **self._beside()}

    def _memory(self):
        parts = ("total", "reserved", "free", "used")
        sizes = [_number(self.text(f"gpu/fb_memory_usage/{part}")) for part in parts]
        in_bytes = [(size or 0) * MIB for size in sizes]
        instances = len(self.all("mig_device/index"))
        return {
            "MemoryInfo": in_bytes,
            # Drivers that tell no reserve predate this call.
            "MemoryInfo_v2": "!13" if sizes[1] is None else in_bytes,
            "MigMode": self.numbers("current_mig|mig_mode/current"),
            "MaxMigDeviceCount": 7,
            **{f"MigDevice.{n}": 99 if n < instances else "!6" for n in range(7)},
        }

    def _health(self):
        errors = {}
        for kind, word in enumerate(("correctable", "uncorrectable")):
            for span, name in enumerate(("volatile", "aggregate")):
                counts = map(_number, self.all(rf"gpu/ecc_errors/{name}/\w+?_{word}\w*"))
                known = [count for count in counts if count is not None]
                errors[f"TotalEccErrors.{kind}.{span}"] = sum(known) if known else None
        active = {n: self.text(rf"clocks_\w+_reasons/(\w+_reason_)?(gpu_)?{n}") for n in _REASONS}
        old = "Throttle" if self.all("clocks_throttle_reasons") else "Event"
        return {
            **errors,
            f"CurrentClocks{old}Reasons": sum(_REASONS[n] for n in active if active[n] == "Active"),
            "EccMode": self.numbers("current_ecc|ecc_mode/current"),
            "RemappedRows": self.numbers(*_ROWS),
            "Fabric": self.numbers("fabric/state", "fabric/status"),
        }

    def _beside(self):
        """What the files next to a text capture add."""
        if self.path.suffix == ".xml":
            return {}
        table = (self.path.parent / "idle.query-gpu.csv").read_text().strip().splitlines()
        columns = dict(zip(table[0].split(", "), table[1].split(", "), strict=False))
        links = re.findall(r"Link (\d+): (.*)", (self.path.parent / "nvlink-s.txt").read_text())
        return {
            "CudaComputeCapability": columns["compute_cap"].split("."),
            **{f"NvLinkState.{link}": int("GB/s" in speed) for link, speed in links},
        }


def install_capture(nvml, path):
    answers = Capture(path).answers()
    driver = answers.pop("driver")
    nvml.install(answers, driver=driver)
