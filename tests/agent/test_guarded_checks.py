"""A check that misbehaves costs that one check, and leaves nothing behind."""

import signal
import time

import psutil
import pytest

from fleetcheck.agent.lock import machine_lock
from tests.support.cli import Running, codes, run_local, write_spec
from tests.support.cluster import is_running, wait_until
from tests.support.kinds import own_kind

WAYS = [
    "segfault",
    "exit_quietly",
    "raise",
    "import",
    "hang_at_exit",
    "flood_output",
    "flood_findings",
    "leave_a_daemon",
    "measure_nan",
    "say_odd_things",
]


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    checks = [own_kind(folder, "Misbehave", name=how, how=how, file=folder / how) for how in WAYS]
    healthy = {"check": "command", "name": "healthy", "run": "true"}
    ran = run_local(folder, *checks, healthy, env={"FLEETCHECK_LOCK_DIR": str(folder)})
    ran.folder = folder
    return ran


def only_finding(result):
    (finding,) = result["findings"]
    assert (result["status"], finding["severity"]) == ("error", "error")
    return finding


def test_the_other_checks_are_untouched(audit):
    assert audit.result("healthy")["status"] == "pass"


def test_a_segfault_names_its_step_and_keeps_what_came_before(audit):
    result = audit.result("segfault")
    finding = only_finding(result)
    assert finding["code"] == "check.crashed"
    for text in ("SIGSEGV", "about to segfault", "last words"):
        assert text in finding["message"]
    assert result["facts"] == {"before": True}


def test_exiting_zero_halfway_is_no_pass(audit):
    assert "exited with 0 at" in only_finding(audit.result("exit_quietly"))["message"]


def test_an_exception_is_an_error_with_its_cause(audit):
    assert only_finding(audit.result("raise"))["message"].endswith("RuntimeError: boom")


def test_a_missing_library_is_named_with_the_interpreter(audit):
    finding = only_finding(audit.result("import"))
    assert (finding["code"], finding["subject"]) == ("check.missing_library", "no_such_library")
    assert "/python" in finding["message"]


def test_a_hang_at_exit_keeps_the_result(audit):
    assert audit.result("hang_at_exit")["status"] == "pass"


def test_a_flood_of_output_is_capped(audit):
    assert len(only_finding(audit.result("flood_output"))["message"]) < 5000


def test_a_flood_of_findings_is_capped_without_hiding_a_failure(audit):
    result = audit.result("flood_findings")
    assert result["status"] == "fail"
    assert len(result["findings"]) == 202
    assert "4,800 more" in result["findings"][-1]["message"]
    assert max(len(finding["message"]) for finding in result["findings"]) < 7000


def test_a_daemon_is_ended_though_it_left_the_session_and_its_environment(audit):
    assert audit.result("leave_a_daemon")["status"] == "pass"
    assert not is_running(int((audit.folder / "leave_a_daemon").read_text()))


def test_a_measurement_that_is_no_number_is_an_error(audit):
    assert "finite" in only_finding(audit.result("measure_nan"))["message"]


def test_facts_are_made_valid_json(audit):
    assert audit.result("say_odd_things")["facts"]["odd"] == {"nan": "NaN", "name": "caf\\udce9"}


@pytest.mark.slow
def test_a_hang_is_ended_at_the_deadline(tmp_path):
    hang = own_kind(tmp_path, "Misbehave", how="hang", file=tmp_path / "pid", timeout="3s")
    ran = run_local(tmp_path, {**hang, "severity": "warn"})
    finding = only_finding(ran.result())
    assert (ran.code, finding["code"]) == (3, "check.timeout")
    assert "stuck at: about to hang\nwaiting for the mount" in finding["message"]
    assert not is_running(int((tmp_path / "pid").read_text()))


def hanging(folder, **keys):
    pid_file = folder / "pid"
    hang = own_kind(folder, "Misbehave", how="hang", file=pid_file, needs=["first"], **keys)
    spec = write_spec(folder, {"check": "command", "name": "first", "run": "true"}, hang)
    running = Running("run", spec, "--local", "--json", "-", env={"TMPDIR": str(folder)})
    return running, int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))


@pytest.mark.slow
def test_the_deadline_holds_while_the_agent_is_frozen(tmp_path):
    running, check = hanging(tmp_path, timeout="4s")
    with running:
        running.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not is_running(check))
        # It would wait here if the frozen agent still held the machine.
        with machine_lock(alone=True, wait=lambda: time.sleep(0.05)):
            running.process.send_signal(signal.SIGCONT)
        assert codes(running.finish().result("misbehave")) == ["check.timeout"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupt_gives_a_partial_report(tmp_path, number):
    running, check = hanging(tmp_path)
    with running:
        running.process.send_signal(number)
        ran = running.finish()
    assert (ran.code, ran.report["verdict"], ran.report["partial"]) == (3, "error", True)
    assert ran.result("first")["status"] == "pass"
    assert codes(ran.result("misbehave")) == ["run.interrupted"]
    assert not is_running(check)
    assert not list(tmp_path.glob("fleetcheck-run-*"))


@pytest.mark.slow
def test_nothing_outlives_a_killed_agent(tmp_path):
    running, _ = hanging(tmp_path)
    with running:
        started = psutil.Process(running.process.pid).children(recursive=True)
        assert started
    wait_until(lambda: not any(is_running(process.pid) for process in started), 20)
