import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.support.cli import fleetcheck
from tests.support.fleets import COMMAND, blank, hostile_report
from tests.support.needs import ROOT

FOLDER = ROOT / "docs" / "schemas"


def validator(name):
    return Draft202012Validator(json.loads((FOLDER / f"{name}.schema.json").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spec.schema.json", "report.schema.json"])
def test_the_published_schema_is_a_valid_schema(name):
    Draft202012Validator.check_schema(json.loads((FOLDER / name).read_text()))


@pytest.mark.parametrize("path", sorted(ROOT.glob("deploy/specs/*.yaml")), ids=lambda p: p.name)
def test_the_shipped_specs_are_valid(path):
    validator("spec").validate(yaml.safe_load(path.read_text()))


@pytest.mark.slow
def test_what_init_and_run_write_is_valid(tmp_path):
    assert fleetcheck("init", "--local", cwd=tmp_path).code in (0, 1)
    validator("spec").validate(yaml.safe_load((tmp_path / "fleetcheck.yaml").read_text()))
    ran = fleetcheck("run", "fleetcheck.yaml", "--local", "--json", "-", cwd=tmp_path)
    validator("report").validate(ran.report)


def test_reports_are_valid_and_a_wrong_status_is_not():
    kept = Path(__file__).with_name("schema-1-report.json").read_text()
    for text in (kept, blank().to_json(), hostile_report().to_json()):
        validator("report").validate(json.loads(text))
    assert not validator("report").is_valid(json.loads(kept.replace('"warn"', '"amber"')))


@pytest.mark.parametrize(
    ("document", "valid"),
    [
        ({"checks": [{"check": "gpus", "count": "${N}", "arch": "sm_90"}], "expect": ["a"]}, True),
        ({"checks": [{"check": "mine:Check", "anything": 1}], "compare": {"drift": False}}, True),
        ({"waivers": [{"code": "x.y", "reason": "r", "expires": "2027-01-01"}]}, True),
        ({"waivers": [{"code": "x.y", "reason": "r"}]}, False),
        ({"checks": [{"check": "gpu"}]}, False),
        ({"checks": [{"check": "gpus", "cuont": 4}]}, False),
        ({"checks": [{"check": "gpus", "count": "four"}]}, False),
        ({"groups": {"g": {"checks": [{"check": "checkpoint"}]}}}, False),
        ({"checks": [COMMAND | {"severity": "error"}]}, False),
    ],
)
def test_the_spec_schema_takes_what_fleetcheck_takes(document, valid):
    assert validator("spec").is_valid(document) == valid
