"""Readers of NVML, sysfs and the kernel log. None of them opens a GPU context."""
