import pytest

from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.spec.loading import load_spec
from tests.support.cli import fleetcheck, write_spec
from tests.support.fleets import COMMAND

SECRET = "hf_0123456789"


@pytest.mark.slow
def test_no_output_holds_a_secret_that_the_coordinator_handled(tmp_path):
    folder = tmp_path / SECRET
    folder.mkdir()
    limits = {"speed": {"where": {"key": "${HF_TOKEN}"}, "min": 1}}
    checks = {**COMMAND, "limits": limits}, {"check": "command", "run": "false", "name": "bad"}
    waiver = {"check": "bad", "reason": "see ${HF_TOKEN}", "expires": "2001-01-01"}
    spec = write_spec(folder, *checks, name="run ${HF_TOKEN}", waivers=[waiver])
    outputs = {flag: tmp_path / flag for flag in ("json", "prom", "junit", "html")}
    flags = [word for flag, path in outputs.items() for word in (f"--{flag}", path)]
    ran = fleetcheck("run", spec, "--local", *flags, env={"HF_TOKEN": SECRET})
    assert ran.code == 1
    assert "see [redacted]" in ran.stdout
    for text in (ran.stdout, ran.stderr, *(path.read_text() for path in outputs.values())):
        assert SECRET not in text


@pytest.mark.parametrize(
    ("check", "keys"), [({"name": "${KEY}"}, {}), ({}, {"expect": ["${KEY}"]})]
)
def test_a_secret_cannot_be_a_name(tmp_path, check, keys):
    with pytest.raises(UsageError, match="contains a secret") as caught:
        load_spec(write_spec(tmp_path, COMMAND | check, **keys), variables={"KEY": SECRET})
    assert SECRET not in str(caught.value)


@pytest.mark.slow
def test_an_argument_that_is_not_utf8_does_not_cost_the_report(tmp_path):
    spec = write_spec(tmp_path, COMMAND).rename(tmp_path / "caf\udce9.yaml")
    assert fleetcheck("run", spec, "--local", "--json", "-").report["name"] == "caf\\udce9"
