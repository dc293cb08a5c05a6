"""A script that runs one command and sees to it that nothing it started lives on.

It ends the command and all its descendants when the command exits, when its time is up, or when
stdin closes, which the agent's death does too. It then writes how things ended to stdout. It needs
nothing more from the agent, so a deadline holds even while the agent is frozen.
"""

import contextlib
import ctypes
import marshal
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process that outlasts SIGKILL by this long is stuck in the kernel.
KILL_PATIENCE = 10.0


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _become(argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, output: int) -> None:
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    with contextlib.suppress(OSError):
        os.chdir(cwd)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(2, b"cannot start %s: %s\n" % (argv[0], str(error.strerror).encode()))


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def _reap(codes: dict[int, int]) -> bool:
    """Collect the children that have ended. Returns whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _end_all(codes: dict[int, int]) -> list[int]:
    """Kill every descendant, and return those that would not die."""
    give_up = time.monotonic() + KILL_PATIENCE
    pause = 0.001
    while _reap(codes):
        left = _descendants()
        if time.monotonic() > give_up:
            return left
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
    return []


def main() -> None:
    # Ray kills a dead actor's direct children, so the guard must be a grandchild.
    if os.fork():
        os.wait()
        os._exit(0)
    order = marshal.load(sys.stdin.buffer)
    for descriptor in (order["output"], *order["held"]):
        os.set_inheritable(descriptor, False)
    # Orphans come to us, even those that left the session to become daemons.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)

    if not (command := os.fork()):
        try:
            _become(order["argv"], order["env"], order["cwd"], order["output"])
        finally:
            os._exit(127)

    codes: dict[int, int] = {}
    deadline = time.monotonic() + order["timeout"]
    while _reap(codes) and command not in codes and (left := deadline - time.monotonic()) > 0:
        ready = select.select([0, woken], [], [], min(left, 3600))[0]
        if 0 in ready or (ready and signal.SIGTERM in os.read(woken, 4096)):
            break
    code = codes.get(command)
    timed_out = code is None and time.monotonic() >= deadline
    ending = {"code": code, "timed_out": timed_out, "stuck": _end_all(codes)}
    with contextlib.suppress(BrokenPipeError):
        os.write(1, marshal.dumps(ending))
    os._exit(0)


if __name__ == "__main__":
    main()
