"""Readers of NVML, sysfs and /proc. None of them opens a GPU context."""
