"""Runs the real command in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.fork_server import run_forked

COMMAND = (sys.executable, "-m", "fleetcheck")


def _startup_variables(env):
    """Those that take effect as an interpreter starts, and so not in a fork."""
    return {k: v for k, v in env.items() if k.startswith(("PYTHON", "LC_", "LANG", "LD_", "TZ"))}


_USUAL_STARTUP = _startup_variables(os.environ)


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str

    @property
    def report(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    @property
    def driver_log(self):
        found = re.search(r"the Ray driver's log is in (\S+)", self.stderr)
        return found and Path(found[1])

    def node(self, name=None):
        (found,) = [node for node in self.report["nodes"] if name in (None, node["name"])]
        return found

    def result(self, name=None, node=None):
        (found,) = [r for r in self.node(node)["results"] if name in (None, r["name"])]
        return found


def codes(holder):
    """The finding codes of a result, node, group or report in JSON form."""
    return [finding["code"] for finding in holder["findings"]]


def fleetcheck(*arguments, env=None, cwd=None, timeout=240):
    arguments, env = list(map(str, arguments)), {**os.environ, **(env or {})}
    if _startup_variables(env) == _USUAL_STARTUP:
        return Ran(*run_forked(arguments, env, cwd, timeout))
    done = subprocess.run(
        [*COMMAND, *arguments],
        capture_output=True,
        encoding="utf-8",
        env=env,
        cwd=cwd,
        timeout=timeout,
        check=False,
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def write_spec(folder, *checks, **keys):
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump({"version": 1, "checks": list(checks), **keys}))
    return path


def run_local(folder, *checks, flags=(), env=None, **keys):
    """Audit this machine with these checks, and return the exit code and the report."""
    spec = write_spec(folder, *checks, **keys)
    return fleetcheck("run", spec, "--local", "--json", "-", *flags, env=env, cwd=folder)


class Running:
    """The command in the background. Leaving the block ends it, if it has not ended."""

    def __init__(self, *arguments, env=None, cwd=None, prefix=()):
        self._outputs = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *COMMAND, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._outputs[0],
            stderr=self._outputs[1],
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )

    def _written(self, index):
        return os.pread(self._outputs[index].fileno(), 1 << 26, 0).decode()

    @property
    def stderr(self):
        return self._written(1)

    def finish(self, timeout=120):
        return Ran(self.process.wait(timeout), self._written(0), self.stderr)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for output in self._outputs:
            output.close()
