"""Options as people type them."""

import pytest
import yaml

from fleetcheck import UsageError, load_spec


def check_of(text):
    return load_spec({"checks": [yaml.safe_load(text)]}).groups[0].entries[0].check


@pytest.mark.parametrize(
    ("written", "versions"),
    [
        ("[vllm==0.28.0]", {"vllm": "==0.28.0"}),
        ("vllm==0.28.0", {"vllm": "==0.28.0"}),
        ("[torch>=2.4,<3, numpy]", {"torch": ">=2.4,<3", "numpy": None}),
        ('["ray[default] == 2.61.0", python>=3.10]', {"ray": "== 2.61.0", "python": ">=3.10"}),
        ('"a==1\\n\\nb\\n"', {"a": "==1", "b": None}),
        ("{vllm: 0.28.0}", {"vllm": "0.28.0"}),
    ],
)
def test_packages_as_pip_takes_them(written, versions):
    assert check_of(f"{{check: packages, require: {written}}}").versions == versions


@pytest.mark.parametrize("written", ["[vllm=0.28]", "[vllm==]", "['==1']", "['']", "[]", "' '"])
def test_a_broken_pin_is_refused(written):
    with pytest.raises(UsageError):
        check_of(f"{{check: packages, require: {written}}}")


@pytest.mark.parametrize("kind", ["gpus", "toolchain"])
def test_architectures(kind):
    check = check_of(f"{{check: {kind}, arch: [sm90, SM_120, 8.9, '10.0', compute_80, GFX90A]}}")
    assert check.arch == ("sm_90", "sm_120", "sm_89", "sm_100", "sm_80", "gfx90a")


def test_a_path_that_no_node_can_have_warns():
    checks = [{"check": "checkpoint", "path": "s3://bucket/m"}, {"check": "fit", "path": "$MODEL"}]
    spec = load_spec({"python": "$VENV/bin/python", "checks": checks})
    assert sorted(warning.message.split(" is ")[0] for warning in spec.warnings) == [
        "`path`: $MODEL",
        "`path`: s3://",
        "`python`: $VENV",
    ]
