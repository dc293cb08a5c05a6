"""Writes the build's log file, and keeps the lines that explain a failure."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fleetcheck.checks.lib.programs import Finished, last_lines, run_program
from fleetcheck.checks.serving.build.sources import without_credentials

_ERROR = re.compile(rb"(?:[:)] (?:fatal )?error ?:|nvcc fatal|^\s*CMake Error)")
# pip prints many lines of its own after the build's last output.
_PIP_EPILOGUE = re.compile(rb"\s*error: subprocess-exited-with-error")
_MAX_TAIL_BYTES = 1 << 14


@dataclass
class BuildLog:
    """Runs programs and records what they print."""

    path: Path
    file: BinaryIO
    env: Mapping[str, str]
    cwd: Path
    # The first compiler error in any of the programs.
    first_error: str = ""
    _end: bytes = b""
    _partial_line: bytes = b""
    _in_epilogue: bool = False

    def run(self, argv: Sequence[str | Path]) -> Finished:
        self.file.write(without_credentials(f"$ {' '.join(map(str, argv))}\n").encode())
        self._end, self._in_epilogue = b"", False
        finished = run_program(argv, env=self.env, cwd=self.cwd, on_output=self.record)
        self._record_line(self._partial_line)
        self._partial_line = b""
        return finished

    def record(self, chunk: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        if len(self._partial_line) > _MAX_TAIL_BYTES:
            lines, self._partial_line = [*lines, self._partial_line], b""
        for line in lines:
            self._record_line(line)
        self.file.flush()

    def _record_line(self, line: bytes) -> None:
        text = without_credentials(line.decode(errors="replace"))
        self.file.write(f"{text}\n".encode())
        if not self.first_error and _ERROR.search(line):
            self.first_error = text.strip()[:500]
        self._in_epilogue = self._in_epilogue or bool(_PIP_EPILOGUE.match(line))
        if not self._in_epilogue:
            self._end = (self._end + f"{text[:400]}\n".encode())[-_MAX_TAIL_BYTES:]

    def ending(self) -> str:
        """The last program's last lines, after the first compiler error if that came earlier."""
        end = last_lines(self._end)
        if self.first_error[:200] in end:
            return end
        return f"{self.first_error}\n...\n{end}"
