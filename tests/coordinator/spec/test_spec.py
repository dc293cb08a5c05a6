import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck import UsageError, load_spec
from fleetcheck.coordinator.spec.variables import expand
from tests.support.needs import ROOT

FULL = """\
version: 1
name: rollout
python: /opt/base/python
env: {A: top, B: top}
min_passing: 90%
checks:
  - {check: paths, writable: /tmp, min_free: 1 GiB}
groups:
  big:
    select: {labels: {pool: big, gpus: 4}, nodes: "gpu-*", head: false}
    expect: 8
    env: {B: 0, C: yes}
    checks:
      - check: packages
        require: {vllm: 2.10, torch: 2.13.0+cu130, transformers: ">=5.17,<6"}
        env: {C: 010}
        needs: paths
        timeout: 5m
      - check: command
        run: echo ${WHO} ${UNSET:-${WHO}} $${HOME} $HOME
        python: /opt/own/python
        limits: {speed: {min: 150T}, heat: [{where: {gpu: 0}, max: 90}]}
  small:
    select: {labels: {pool: small}}
    expect: [a, b]
    min_passing: 1
"""
PATHS = "checks:\n  - {check: paths, writable: /tmp}\n"


@pytest.fixture
def load(tmp_path):
    def read(content):
        path = tmp_path / "spec.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(path, variables={"WHO": "me: {x}", "EMPTY": "", "MY_TOKEN": "hunter2!"})

    return read


@pytest.fixture
def problems(load, tmp_path):
    def refused(content):
        with pytest.raises(UsageError) as error:
            load(content)
        return str(error.value).replace(f"{tmp_path}/spec.yaml:", "").split("\n")

    return refused


def test_top_level_keys_add_up_merge_or_are_defaults(load):
    big, small = load(FULL).groups
    _, packages, command = big.entries
    assert [entry.name for entry in small.entries] == ["paths"]
    assert packages.env == {"A": "top", "B": "0", "C": "010"}
    assert (packages.python, command.python) == ("/opt/base/python", "/opt/own/python")
    assert (big.min_passing.of(8), big.min_passing.of(10), small.min_passing.of(2)) == (8, 9, 1)
    assert (big.expect, small.expect) == (8, ("a", "b"))


def test_values_stay_as_they_were_typed(load):
    big = load(FULL).groups[0]
    paths, packages, command = big.entries
    assert packages.check.require["vllm"] == "2.10"
    assert command.env["C"] == "yes"
    assert big.select.labels == {"pool": "big", "gpus": "4"}
    assert command.check.command == "echo me: {x} me: {x} ${HOME} $HOME"
    assert (paths.check.writable, paths.check.min_free) == ((Path("/tmp"),), 2**30)
    assert (packages.timeout, packages.needs) == (300, ("paths",))
    assert (command.limits["speed"][0].min.value, command.limits["heat"][0].where) == (
        150e12,
        {"gpu": "0"},
    )


@pytest.mark.parametrize(
    "saved",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        f"---\n{FULL}---\n",
    ],
    ids=["bom", "utf-16", "crlf", "markers"],
)
def test_how_it_was_saved_changes_nothing(load, saved):
    assert load(saved) == load(FULL)


def test_anchors_and_merges_work(load):
    spec = load("checks:\n- &a {check: command, name: a, run: x}\n- {<<: *a, name: b}\n")
    assert [(e.name, e.check.command) for e in spec.groups[0].entries] == [("a", "x"), ("b", "x")]


def test_every_problem_is_reported_at_once_with_its_line(problems):
    assert problems("""\
min_pasing: 3
checks:
  - check: pakages
  - check: paths
    writeable: [/tmp]
    readable: ["${EMPTY}"]
    min_free: lots
    timout: 3s
  - check: command
    run: echo ${MISSING}
    run: again
    severity: warning
    needs: [path]
  - {check: imports, name: a, names: [os], needs: [b]}
  - {check: imports, name: b, needs: [a]}
""") == [
        "1: unknown key `min_pasing`; did you mean `min_passing`?",
        "3: unknown kind of check `pakages`; did you mean `packages`?",
        "5: unknown key `writeable`; did you mean `writable`?",
        "6: `readable` is an empty path",
        "7: `min_free`: cannot read 'lots': write a number and a unit, such as 1.5GiB, 30s or 150T",
        "8: unknown key `timout`; did you mean `timeout`?",
        "10: the variable MISSING is not set; set it, or write ${MISSING:-default}",
        "11: `run` is already set on line 10",
        "12: `severity` cannot be 'warning'; did you mean `warn`?",
        "13: `command` needs `path`, which is no check here; did you mean `paths`?",
        "14: `needs` form a cycle: a -> b -> a",
        "15: `names` is required",
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "1: the spec is empty"),
        ("# only a comment\n", "1: the spec is empty"),
        ("name: x\n", "the spec has no checks"),
        ("- check: paths\n", "a spec is a mapping"),
        ("checks:\n\t- check: paths\n", "2: has a tab"),
        ("checks:\n\u00a0\u00a0- check: paths\n", "2: indented with non-breaking spaces"),
        ("checks: [{check: command, run: ${WHO}}]\n", 'quote a variable: "${NAME}"'),
        ("checks:\n- check: packages\n  require:\n    a: >=1\n", "4: not valid YAML"),
        ("checks:\n- check: packages\n  require:\n    a: !=1\n", "4: `!=1` reads as a YAML tag"),
        (
            "checks:\n- check: command\n  run: \u201ctrue\u201d\n",
            "3: \u201ctrue\u201d has curly quotes",
        ),
        ("checks:\n- check: command\n  run: echo ${A:+b}\n", "3: cannot read ${A:+b}"),
        ("checks:\n- check: command\n  run:\n", "3: `run` has no value"),
        ("checks:\n- check: command\n  run: {a: b}\n", "3: `run` must be a single value"),
        ("checks:\n- chek: paths\n", "2: each entry under `checks` names its kind"),
        ("checks:\n- check: no.such:Kind\n", "2: cannot import no.such"),
        ("checks:\n- check: json:JSONDecoder\n", "no subclass of fleetcheck.Check"),
        ("checks:\n  check: paths\n", "1: `checks` must be a list"),
        (
            f"{PATHS}  - {{check: paths, writable: /a}}\n",
            "3: the check on line 2 is already called",
        ),
        (f"{PATHS}  - {{check: command, run: x, name: ../up}}\n", "3: `name`: '../up' is no name"),
        (f"{PATHS}  - {{check: command, run: x, needs: command}}\n", "cycle: command -> command"),
        (f"{PATHS}  - {{check: command, run: x, limits: {{a: {{}}}}}}\n", "3: a limit needs `min`"),
        (
            f"{PATHS}  - {{check: command, run: x, limits: {{a: {{mn: 1, max: 2}}}}}}\n",
            "mean `min`",
        ),
        (f"{PATHS}  - {{check: command, run: x, timeout: '${{MY_TOKEN}}'}}\n", "'[redacted]'"),
        (f"{PATHS}  - {{check: command, run: x, limits: {{a: []}}}}\n", "lists no limit"),
        (f"{PATHS}select: {{nodes: []}}\n", "3: `nodes` is empty"),
        (f"{PATHS}version: 2\n", "3: this is a version 2 spec"),
        (f"{PATHS}min_passing: 0.9\n", "3: `min_passing`: '0.9' is not a number of nodes"),
        (f"{PATHS}expect: [gpu-*]\n", "belongs in `select`"),
        (f"{PATHS}select: {{label: {{a: b}}}}\n", "3: unknown key `label`; did you mean `labels`?"),
        (f"{PATHS}env: [A=1]\n", "3: `env` must be a mapping"),
        (f"{PATHS}python: ''\n", "`python` is an empty path"),
        (f"{PATHS}---\n{PATHS}", "4: a second document"),
        ("checks: &a [*a]\n", "expand without end"),
        ("checks: " + "[" * 5000, "cannot be read as YAML"),
        (b"name: caf\xe9\n", "1: this is not UTF-8"),
        (
            "checks:\n- {check: imports, names: os}\n- {check: command, run: x, needs: imports}\n",
            "3: `command` (level quick) needs `imports`, which runs only from level standard",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_one_mistake_gives_one_clear_problem(problems, content, said):
    (problem,) = problems(content)
    assert said in problem


@given(st.data())
def test_a_mangled_spec_loads_or_is_refused(load, data):
    pieces = st.sampled_from(
        ["", "\n", " ", ":", "- ", "[", "{", "}", "~", "*a", "${", "\0", "[]", "{}"]
    )
    text = FULL
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(pieces) + text[at + data.draw(st.integers(0, 12)) :]
    with contextlib.suppress(UsageError):
        assert all(group.entries for group in load(text).groups)


@given(st.text("${}:-A", max_size=12))
def test_a_variables_value_is_never_expanded_again(value):
    assert expand("<${A}>", {"A": value}) == f"<{value}>"


@pytest.mark.parametrize("path", sorted(ROOT.glob("deploy/specs/*.yaml")), ids=lambda p: p.name)
def test_the_shipped_specs_are_valid(path):
    assert load_spec(path, variables={"MODEL_PATH": "/models/m"}).groups


def test_a_module_that_exits_as_it_is_imported_is_a_problem(tmp_path, problems):
    (tmp_path / "exits_at_once.py").write_text("raise SystemExit(0)")
    assert problems("checks: [{check: 'exits_at_once:K'}]") == [
        "1: cannot import exits_at_once: SystemExit: 0"
    ]


def test_the_modules_that_a_kind_imports_from_beside_it_travel_too(tmp_path, load):
    (tmp_path / "beside_it.py").write_text("")
    (tmp_path / "unrelated.py").write_text("")
    (tmp_path / "travels.py").write_text(
        "import beside_it, fleetcheck\nclass K(fleetcheck.Check):\n kind = 'k'\n def run(s, h): ..."
    )
    assert load("checks: [{check: 'travels:K'}]").user_modules.keys() == {"travels", "beside_it"}
