"""Builds synthetic sysfs trees, with the /proc and /dev beside them."""

import pytest

GIB = 1 << 30


class Tree:
    def __init__(self, root):
        self.root, self.path = root, root / "sys"
        (self.path / "class").mkdir(parents=True)
        self._cards = 0

    def write(self, folder, files):
        for name, content in files.items():
            file = folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        return folder

    def pci(self, address, pci_id="10de:2bb5", driver="", pci_class="0x030200", under="", **files):
        vendor, device = pci_id.split(":")
        identity = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": pci_class}
        folder = self.write(self.path / "devices" / under / address, {**identity, **files})
        self._link(self.path / "bus/pci/devices" / address, folder)
        if driver:
            self._link(folder / "driver", self.path / "bus/pci/drivers" / driver)
        return folder

    def amd(self, address="0000:03:00.0", pci_id="1002:744c", target=110000, **files):
        """A healthy card with its KFD node. Returns its PCI folder."""
        usual = {
            "mem_info_vram_total": 24 * GIB,
            "mem_info_vram_used": 30 << 20,
            "mem_info_gtt_total": 32 * GIB,
            "mem_info_gtt_used": 15 << 20,
            "pp_dpm_pcie": "0: 2.5GT/s, x1 78Mhz\n1: 16.0GT/s, x16 623Mhz *",
            "hwmon/hwmon2/temp1_label": "edge",
            "hwmon/hwmon2/temp1_input": 45_000,
            "hwmon/hwmon2/temp1_crit": 100_000,
        }
        folder = self.pci(address, pci_id, "amdgpu", "0x030000", **{**usual, **files})
        self._link(self.path / f"class/drm/card{self._cards}/device", folder)
        self._cards += 1
        location = int(address[5:7], 16) << 8
        properties = f"simd_count 48\ngfx_target_version {target}\nlocation_id {location}"
        node = self.path / f"class/kfd/kfd/topology/nodes/{self._cards}"
        self.write(node, {"properties": properties, "gpu_id": 1000 + self._cards})
        return folder

    def mi300(self, address="0000:05:00.0", partitions=8, **files):
        """As newer kernels show it: each partition has a `unique_id` of its own."""
        folder = self.amd(address, "1002:74a1", 90402, mem_info_vram_total=192 * GIB, **files)
        first, self._cards = self._cards, self._cards + partitions - 1
        for part in range(partitions):
            location = int(address[5:7], 16) << 8 | part
            properties = f"simd_count 152\ngfx_target_version 90402\nlocation_id {location}"
            bank = f"heap_type 1\nsize_in_bytes {192 * GIB // partitions}"
            self.write(
                self.path / f"class/kfd/kfd/topology/nodes/{first + part}",
                {
                    "properties": f"{properties}\ndomain 0\nunique_id {location}",
                    "mem_banks/0/properties": bank,
                },
            )
        return folder

    def bc250(self, **files):
        board = {"mem_info_vram_total": GIB // 2, "mem_info_gtt_total": int(7.4 * GIB)}
        board |= {"pp_dpm_pcie": "", "gpu_busy_percent": 655}
        return self.amd("0000:01:00.0", "1002:13fe", 100103, **{**board, **files})

    def adapter(self, number, address=None, board="MT_0838", interface=None, under="", **files):
        """An active 400 Gb/s InfiniBand port, or what `files` make it. Returns its folder."""
        address = address or f"0000:{0x50 + number:02x}:00.0"
        pci = self.pci(address, "15b3:1021", "mlx5_core", "0x020700", under)
        if interface:
            self.write(pci / "net" / interface, {"dev_port": 0, "carrier_changes": 4})
        device = self.path / f"class/infiniband/mlx5_{number}"
        self.write(device, {"board_id": board, "fw_ver": "28.41.1000"})
        self._link(device / "device", pci)
        usual = {
            "state": "4: ACTIVE",
            "phys_state": "5: LinkUp",
            "rate": "400 Gb/sec (4X NDR)",
            "link_layer": "InfiniBand",
            "counters/link_downed": 7,
            "counters/symbol_error": 900,
        }
        return self.write(device / "ports/1", usual | files)

    def render_client(self, pid, name, address, kibibytes):
        """A process that has the GPU open through Vulkan or OpenGL."""
        info = f"drm-pdev:\t{address}\ndrm-client-id:\t7\ndrm-memory-gtt:\t{kibibytes} KiB"
        process = self.root / f"proc/{pid}"
        self.write(process, {"comm": name, "fdinfo/5": info, "fdinfo/6": info})
        for descriptor in "56":
            self._link(process / "fd" / descriptor, "/dev/dri/renderD128")

    def _link(self, link, target):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")
