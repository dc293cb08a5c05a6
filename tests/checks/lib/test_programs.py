import sys

from fleetcheck.checks.lib.programs import run_program

_FILL_A_LARGE_PIPE = """
import fcntl, os
fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20)
os.write(1, b"x" * 900_000 + b"\\nend")
os._exit(0)
"""


def test_output_still_in_the_pipe_at_exit_is_read():
    finished = run_program([sys.executable, "-S", "-c", _FILL_A_LARGE_PIPE])
    assert (len(finished.stdout), finished.tail[-3:]) == (900_004, "end")


def test_a_child_that_writes_for_ever_does_not_hold_the_result():
    assert run_program(["sh", "-c", "yes & exit 4"]).code == 4
