import re
import shlex
import subprocess
import sys

from tests.support.commands import parsed
from tests.support.needs import ROOT, program

UNIT = (ROOT / "deploy" / "systemd" / "fleetcheck.service").read_text()
PROGRAM = "/opt/fleetcheck/bin/fleetcheck"


def complaints(unit, folder):
    # systemd requires that the program exists.
    file = folder / "fleetcheck.service"
    file.write_text(unit.replace(PROGRAM, sys.executable))
    command = [program("systemd-analyze"), "verify", "--man=no", file]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # It exits 0 on an unknown key, and also complains of the machine's own units.
    return done.returncode, [line for line in done.stderr.splitlines() if file.name in line]


def test_systemd_accepts_the_unit_and_would_not_accept_a_misspelt_key(tmp_path):
    assert complaints(UNIT, tmp_path) == (0, [])
    assert complaints(UNIT.replace("RestartSec", "RestartSecs"), tmp_path)[1]


def test_the_unit_serves_and_validates_the_same_spec_on_a_named_cluster():
    settings = shlex.split(" ".join(re.findall(r"^Environment=(.*)", UNIT, re.M)))
    environment = dict(setting.split("=", 1) for setting in settings)
    serve, validate = (
        parsed(shlex.split(line.replace("$FLEETCHECK_OPTIONS", environment["FLEETCHECK_OPTIONS"])))
        for line in re.findall(rf"^Exec\w+={PROGRAM} (.*)", UNIT, re.M)
    )
    assert serve["spec"] == validate["spec"]
    assert serve["listen"] == "127.0.0.1:9844"
    assert environment["RAY_ADDRESS"] == "auto"
