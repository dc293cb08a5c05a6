"""Puts a stand-in library under the real NVML binding. See nvml_stand_in.c for the answers."""

import ctypes
import subprocess
from pathlib import Path

import pynvml
import pytest

from tests.support.needs import program

MIB, GIB = 1 << 20, 1 << 30


def blackwell(index, **changes):
    """A healthy, idle 96 GB card. Synthetic: there is no capture of one."""
    return {
        "Name": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "UUID": f"GPU-{index:08d}-0000-0000-0000-000000000000",
        "PciInfo": f"00000000:{0xA1 + index:02X}:00.0",
        "CudaComputeCapability": (12, 0),
        "MemoryInfo_v2": memory(97887 * MIB),
        "MigMode": (0, 0),
        "EccMode": (1, 1),
        **{f"TotalEccErrors.{kind}.{span}": 0 for kind in (0, 1) for span in (0, 1)},
        "RemappedRows": (0, 0, 0, 0),
        "Temperature.0": 35,
        "MarginTemperature": 52,
        "PowerUsage": 31_000,
        "CurrentClocksEventReasons": 0x1,
        "Field.230": 0,
        "PcieReplayCounter": 0,
        "CurrPcieLinkGeneration": 5,
        "MaxPcieLinkGeneration": 5,
        "CurrPcieLinkWidth": 16,
        "MaxPcieLinkWidth": 16,
        "ComputeProcesses": (),
        "GraphicsProcesses": (),
        **changes,
    }


def memory(total, used=0, reserved=600 * MIB):
    return total, reserved, total - reserved - used, used


class StandIn:
    def __init__(self, library, folder):
        self.folder = folder
        # For a process of its own.
        self.env = {"LD_LIBRARY_PATH": str(library.parent), "NVML_STAND_IN": str(folder)}

    def install(self, *gpus, driver="580.95.05"):
        self.answer("", {"Init": 0, "Count": len(gpus), "DriverVersion": driver})
        for index, answers in enumerate(gpus):
            self.answer(index, {"Handle": 0, **answers})

    def answer(self, gpu, answers):
        """Change answers, even while a check runs. None is "not supported"; "!15" an error."""
        folder = self.folder / str(gpu)
        folder.mkdir(exist_ok=True)
        for question, value in answers.items():
            text = " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
            (folder / "next").write_text("!3" if value is None else text)
            (folder / "next").replace(folder / question)


def build_library(folder):
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def put_under_binding(library, answers, monkeypatch):
    stand_in = StandIn(library, answers)
    stand_in.answer("", {"Init": "!9"})
    monkeypatch.setenv("NVML_STAND_IN", str(stand_in.folder))
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return stand_in


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(nvml_library, tmp_path_factory, monkeypatch):
    """Until a test installs GPUs, the driver is not loaded."""
    return put_under_binding(nvml_library, tmp_path_factory.mktemp("answers"), monkeypatch)
