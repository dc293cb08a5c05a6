"""Spoils the all-reduce of a rank's process, through a sitecustomize module on its path."""

import os

_SITECUSTOMIZE = """
import os, sys, time
import torch.distributed as dist

real = dist.all_reduce

def all_reduce(tensor):
    rank = dist.get_rank()
    if tensor.numel() == 1:
        return real(tensor)
    {fault}

dist.all_reduce = all_reduce
"""

ONE_WRONG_SUM = "real(tensor); tensor[7] += rank"
ZEROS = "real(tensor); tensor.zero_()"
HANG = "time.sleep(600) if rank else real(tensor)"
HANG_WITH_P2P = "real(tensor) if os.getenv('NCCL_P2P_DISABLE') == '1' else time.sleep(600)"
DEATH = "os.kill(os.getpid(), 9) if rank else real(tensor)"


def spoil_ranks(monkeypatch, folder, fault):
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(fault=fault))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
