import re
from typing import get_args

import pytest

from fleetcheck.checks.base import CodeInfo
from fleetcheck.checks.observations import Action, Finding
from fleetcheck.checks.registry import builtin_kind, kind_names
from fleetcheck.coordinator.report.codes import Code
from tests.support.fleets import judged
from tests.support.needs import ROOT


def source(folder):
    files = [path for path in (ROOT / folder).rglob("*.py") if path.name != "codes.py"]
    return "".join(path.read_text() for path in files)


def test_the_agent_reports_exactly_the_declared_check_codes():
    used = set(re.findall(r'"(check\.[a-z_]+)"', source("agent")))
    assert used == {code.value for code in Code if code.startswith("check.")}


def test_the_coordinator_uses_every_other_code_and_never_as_a_string():
    text = source("coordinator")
    assert set(re.findall(r"\bCode\.([A-Z_]+)", text)) >= {
        code.name for code in Code if not code.startswith("check.")
    }
    assert [code for code in Code if f'"{code.value}"' in text] == []


def test_a_finding_holds_its_code_as_plain_text():
    finding = Code.NODE_LOST.finding("it died")
    assert (type(finding.code), finding.code, finding.severity) == (str, "node.lost", "error")


@pytest.mark.parametrize("name", kind_names())
def test_every_code_of_a_kind_declares_its_action(name):
    for code, info in builtin_kind(name).codes.items():
        assert isinstance(info, CodeInfo), code
        assert info.action in get_args(Action), code


def test_a_finding_gets_the_action_of_its_code_unless_it_names_one():
    findings = [
        Finding("command.not_started", message="m"),
        Finding("command.not_started", message="m", action="none"),
        Finding("check.bad_interpreter", message="m"),
        Finding("undeclared", message="m"),
    ]
    (result,) = judged({"a": findings}).nodes[0].results
    assert [f.action for f in result.findings] == ["fix_software", "none", "fix_spec", "none"]
