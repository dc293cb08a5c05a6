"""The command against the node: its GPUs, driver and port."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from dataclasses import replace

from fleetcheck.checks.lib.devices.visibility import active_masks
from fleetcheck.checks.lib.text import counted, either, shortened
from fleetcheck.checks.observations import Finding, NotChecked
from fleetcheck.checks.serving.launch.ports import bind_error
from fleetcheck.checks.serving.launch.situation import Seen, Situation, finding, release, warning

# The oldest driver that runs each major version of CUDA.
_DRIVERS = {11: 450, 12: 525, 13: 580}
# The wheels of the versions that were read are built for these.
_WHEEL_CUDA, _WHEEL_CAPABILITY = "13.0", 75
_BLACKWELL, _BLACKWELL_CUDA = 100, (12, 8)
_COMPAT_LIBRARIES = "/usr/local/cuda/compat"
_PORTS_TO_TRY = 20


def gpu_count(situation: Situation, flag: str, needed: int, works: Callable[[int], bool]) -> Seen:
    """`works` says which sizes of `flag` the model can be split by."""
    machine, command = situation.machine, situation.command
    found = len(machine.devices)
    if not machine.is_counted:
        yield NotChecked(flag, "the number of GPUs: `assume` gives no `gpus`")
    elif found < needed and (machine.inventory.has_gpu or machine.is_assumed):
        largest = found * command.size(flag) // needed
        fewer = next(filter(works, range(largest, 0, -1)), None)
        hints = [f"use {fewer}" if fewer else "", "use a node with more GPUs"]
        if masks := active_masks(command.env):
            hints.append(f"check {shortened(masks)}")
        if any(gpu.mig for gpu in machine.inventory.gpus):
            hints.append("turn MIG off: a server can use only one instance")
        message = f"the command needs {counted(needed, 'GPU')} on this node, and can use {found}"
        yield finding("gpus", flag, message, ", or ".join(filter(None, hints)))


def equal_nodes(situation: Situation, ranks: int) -> Seen:
    if ranks % (nodes := situation.command.size("--nnodes")):
        working = either([count for count in range(1, 65) if ranks % count == 0])
        message = f"{counted(ranks, 'rank')} cannot be shared out equally to {nodes} nodes"
        yield situation.refusal("parallelism", "--nnodes", message, f"use {working}", drifts=True)


def wheel_and_driver(situation: Situation) -> Seen:
    """For vLLM and SGLang."""
    server, installed = situation.command.server, situation.installed
    if situation.is_below(_WHEEL_CAPABILITY):
        message = f"has no code for sm_{situation.capability}; it needs sm_75 or newer"
        hint = f"use a newer GPU, or an older {server.title}"
        yield _software(situation.refusal("capability", server.package, message, hint, drifts=True))
    if situation.is_rocm or situation.gpu is None:
        return
    is_own = installed is not None and not situation.machine.is_assumed
    source = installed.source("torch/version.py") if installed and is_own else ""
    built = re.search(r"^cuda\b.*= *['\"]([0-9.]+)", source, re.MULTILINE)
    cuda = built[1] if built else _WHEEL_CUDA if situation.is_reference_version else ""
    if cuda and situation.capability >= _BLACKWELL and release(cuda) < _BLACKWELL_CUDA:
        message = f"its torch is built for CUDA {cuda}, which has no sm_{situation.capability}"
        yield _software(finding("capability", server.package, message, "install a CUDA 13 build"))
    driver = situation.machine.driver
    if cuda and driver and release(driver)[0] < (least := _DRIVERS.get(release(cuda)[0], 0)):
        message = f"is {driver}, and {server.title}'s CUDA {cuda} needs {least} or newer"
        hint = f"upgrade the driver to {least}, or install a build for an older CUDA"
        if _may_use_compat_libraries(situation):
            yield warning("driver", "driver", f"{message}, unless its compat libraries work", hint)
        else:
            yield finding("driver", "driver", message, hint)


def _software(found: Finding) -> Finding:
    return replace(found, action="fix_software")


def _may_use_compat_libraries(situation: Situation) -> bool:
    command = situation.command
    return (
        command.is_on("VLLM_ENABLE_CUDA_COMPATIBILITY")
        or "compat" in command.env.get("LD_LIBRARY_PATH", "")
        or (not situation.machine.is_assumed and os.path.isdir(_COMPAT_LIBRARIES))
    )


def port(situation: Situation) -> Seen:
    command, number = situation.command, situation.port
    host = command.get("--host", "" if command.server.package == "vllm" else "127.0.0.1")
    opens_none = command.get("--uds") or command.get("--headless") or command.get("--node-rank")
    if situation.machine.is_assumed or opens_none or host.endswith(".sock") or not number:
        return
    error = bind_error(host, number)
    if error is None:
        return
    if error.errno not in (errno.EADDRINUSE, errno.EACCES):
        message = f"{shortened(host, 60)} is not an address of this node"
        yield finding("port", "--host", message, "use 0.0.0.0, or 127.0.0.1")
    elif error.errno == errno.EACCES:
        message = f"user {os.geteuid()} may not open port {number}"
        yield warning("port", "--port", message, f"use {command.server.port}")
    elif situation.predecessor:
        message = f"{number} is in use by {situation.predecessor}"
        hint = "stop that server before this one starts; its GPU memory was counted as free"
        yield warning("port", "--port", message, hint)
    else:
        later = range(number + 1, min(number + _PORTS_TO_TRY, 65_536))
        free = next((other for other in later if bind_error(host, other) is None), "another port")
        hint = f"use {free}, or stop the program that has it"
        yield finding("port", "--port", f"{number} is in use", hint)
