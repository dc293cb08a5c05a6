"""Runs the command in forks of a process that has imported it, which saves 0.5 s of CPU a run."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module

_PRELOADED = ("cli.app", "cli.run", "cli.validate", "cli.report", "cli.diff", "cli.init")
_idle = []


def run_forked(arguments, env, cwd, timeout):
    """Returns the exit code, stdout and stderr. Safe to call from several threads."""
    try:
        server = _idle.pop()
    except IndexError:
        server = subprocess.Popen(
            [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['serve']()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    with (
        tempfile.NamedTemporaryFile("r", encoding="utf-8") as stdout,
        tempfile.NamedTemporaryFile("r", encoding="utf-8") as stderr,
    ):
        request = [arguments, env, os.path.abspath(cwd or "."), timeout, stdout.name, stderr.name]
        print(json.dumps(request), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        _idle.append(server)
        if code == -signal.SIGALRM:
            raise subprocess.TimeoutExpired(arguments, timeout)
        return code, stdout.read(), stderr.read()


def _run(arguments, env, cwd, timeout, stdout, stderr):
    for number, path in enumerate((os.devnull, stdout, stderr)):
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    # As `python -m fleetcheck` sets them.
    sys.path[0], sys.argv[1:] = cwd, arguments
    signal.setitimer(signal.ITIMER_REAL, timeout)
    import_module("fleetcheck.__main__").main()


def serve():
    """Ends when the test process does, because its stdin closes."""
    for name in _PRELOADED:
        import_module(f"fleetcheck.coordinator.{name}")
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                _run(*json.loads(line))
            finally:
                os._exit(127)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
