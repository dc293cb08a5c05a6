import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.host.command import Command, _reported
from fleetcheck.checks.lib.programs import Finished
from fleetcheck.checks.observations import Fact, Finding, Measurement
from tests.support.observing import observe

SPEED = {"name": "read", "value": 2e9, "unit": "bytes_per_second", "better": "higher", "labels": {}}


def printing(text):
    return observe(Command(command=("printf", "%s", text), json=True))


def test_a_failure_shows_the_code_and_the_end_of_the_output():
    finding = observe(Command(command="seq 1000; echo no disk >&2; exit 7")).finding(
        "command.failed"
    )
    assert finding.message.startswith("exited with 7")
    assert "no disk" in finding.message
    assert finding.message.count("\n") <= 20


@pytest.mark.skipif(not os.path.realpath("/bin/sh").endswith("dash"), reason="sh is not dash")
def test_a_script_for_bash_is_not_blamed_on_the_node():
    script = "set -e\nnames=(a b)"
    assert "[bash, -c, SCRIPT]" in observe(Command(command=script)).finding("command.failed").hint
    assert observe(Command(command=("bash", "-c", script))).status == "pass"


def test_a_list_never_meets_a_shell(tmp_path):
    assert observe(Command(command=("echo", f"; touch {tmp_path}/made"))).status == "pass"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [("no-such-program",), "no-such-program"])
def test_a_missing_program_is_an_error(command):
    assert observe(Command(command=command)).status == "error"


def test_it_does_not_wait_for_a_child_in_the_background():
    assert observe(Command(command="sleep 600 & trap 'kill $!' EXIT; (sleep 3 &)")).status == "pass"


def test_json_gives_facts_and_measurements():
    observed = printing(json.dumps({"facts": {"firmware": "1.2"}, "measurements": [SPEED]}))
    assert (observed.facts, observed.value("read")) == ({"firmware": "1.2"}, 2e9)


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        (r'\357\273\277{"facts": {"rack": "\303\251"}}\r\n', "é"),
        (r'{"facts": {"rack": "\351"}}', "\ufffd"),
    ],
)
def test_json_with_a_byte_order_mark_or_invalid_utf8_is_read(printed, value):
    assert observe(Command(command=("printf", printed), json=True)).facts == {"rack": value}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("done", "Expecting value"),
        ({"fact": {}}, "only `facts`"),
        ({"measurements": [{"name": "x"}]}, "needs a name, a value and a unit"),
        ({"measurements": [{**SPEED, "unit": "GB/s"}]}, "use one of"),
        ({"measurements": [{**SPEED, "value": float("nan")}]}, "finite"),
        ({"measurements": [{**SPEED, "labels": {"node": "a"}}]}, "'node'"),
    ],
)
def test_bad_json_is_an_error_that_names_its_cause(document, cause):
    observed = printing(document if isinstance(document, str) else json.dumps(document))
    assert observed.status == "error"
    assert cause in observed.finding("command.bad_json").message


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from([*SPEED, "hardware", "extra"]), ANY_JSON, max_size=2))
@pytest.mark.slow
def test_any_measurement_is_taken_or_refused(changes):
    stdout = json.dumps({"measurements": [SPEED | changes]})
    (seen,) = _reported(Finished(0, stdout, ""), "probe")
    assert isinstance(seen, (Fact, Measurement, Finding))
