import pytest

from fleetcheck.checks.lib.devices.visibility import visible_gpus
from fleetcheck.checks.lib.hardware.gpu import Gpu


@pytest.mark.parametrize(
    ("vendor", "masks", "expected"),
    [
        ("nvidia", {}, [0, 1, 2]),
        ("nvidia", {"CUDA": "2, 0"}, [2, 0]),
        ("nvidia", {"CUDA": "1,-1,2"}, [1]),
        ("nvidia", {"CUDA": ""}, []),
        ("nvidia", {"CUDA": "GPU-b,7"}, [1]),
        ("nvidia", {"HIP": "0"}, [0, 1, 2]),
        ("amd", {"CUDA": "1"}, [1]),
        ("amd", {"CUDA": "1", "HIP": "2"}, [2]),
        ("amd", {"ROCR": "2,1", "HIP": "1"}, [1]),
    ],
)
def test_masks(monkeypatch, vendor, masks, expected):
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    gpus = [Gpu(index=i, vendor=vendor, name="", uuid=f"GPU-{c}0") for i, c in enumerate("abc")]
    assert [gpu.index for gpu in visible_gpus(gpus, vendor)] == expected
