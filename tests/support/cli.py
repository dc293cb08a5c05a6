"""Runs the real command in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import yaml

COMMAND = (sys.executable, "-m", "fleetcheck")


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str

    @property
    def report(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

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
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, **(env or {})},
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
