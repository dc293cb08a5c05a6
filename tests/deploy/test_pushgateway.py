"""`run --push` against a real Pushgateway."""

import http.server
import json
import socket
import threading

import pytest
from prometheus_client.core import GaugeMetricFamily, UnknownMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from fleetcheck.checks.units import Unit
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.outputs.pushgateway import Gateway
from tests.support.cli import run_local
from tests.support.prometheus import fetch, pushgateway

PASSES = {"check": "command", "run": "true"}
METRICS = [GaugeMetricFamily("fleetcheck_run_success", "", 1)]
# bcrypt of "p@ss/word", at the lowest cost.
PASSWORD_HASH = "$2b$04$vTw8BWR7aW2gbShBptW.Ne2Bfrw/u5Tg6IwrsiyrR/OTNhYNfVN/S"


@pytest.fixture
def gateway(tmp_path):
    with pushgateway(tmp_path) as address:
        yield address


def held(url, name):
    families = text_string_to_metric_families(fetch(f"http://{url}/metrics"))
    return [s for family in families for s in family.samples if s.name == f"fleetcheck_{name}"]


@pytest.mark.slow
def test_a_push_replaces_the_last_one_of_its_audit_and_leaves_others(tmp_path, gateway):
    def audit(name, *checks, flags=()):
        return run_local(tmp_path, *checks, flags=["--push", gateway, *flags], name=name).code

    def verdicts():
        return {s.labels["instance"]: s.value for s in held(gateway, "run_success")}

    # Series of one metric with different label names, which a gateway checks for consistency.
    figures = [
        {"name": "figure", "value": 1, "unit": unit.value, "labels": labels}
        for unit in Unit
        for labels in ({}, {"path": '/a "b"\\\n'})
    ]
    measures = {"check": "command", "name": "figures", "json": True}
    measures["run"] = ["printf", "%s", json.dumps({"measurements": figures})]
    nightly = f"nightly on {socket.gethostname()}"
    Gateway(gateway).push("other", METRICS)
    assert audit("nightly", {"check": "command", "run": "exit 1"}, measures) == 1
    assert verdicts() == {nightly: 0, "other": 1}
    (finding,) = held(gateway, "findings")
    assert (finding.labels["job"], finding.labels["code"]) == ("fleetcheck", "command.failed")
    assert len(held(gateway, "measurement_bytes")) == 2

    # A passing recheck of a part must not erase the whole audit's failure.
    assert audit("nightly", PASSES, flags=["--only", "command"]) == 0
    assert verdicts() == {nightly: 0, f"{nightly} only command": 1, "other": 1}
    assert audit("nightly", PASSES) == 0
    assert verdicts()[nightly] == 1
    assert held(gateway, "findings") == held(gateway, "measurement_bytes") == []


def test_a_pass_that_is_not_delivered_is_exit_3_and_keeps_the_password_out(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        ran = run_local(tmp_path, PASSES, flags=["--push", url])
    assert (ran.code, ran.report["verdict"]) == (3, "pass")
    assert "--push did not deliver" in ran.stderr
    assert "hunter2" not in ran.stdout + ran.stderr


@pytest.mark.parametrize(
    ("suffix", "audit", "job", "instance"),
    [
        ("/", "a/b c é", "fleetcheck", "a/b c é"),
        ("/metrics", "pasted", "fleetcheck", "pasted"),
        ("/?tenant=1#top", "query", "fleetcheck", "query"),
        ("/metrics/job/cron/instance/nœud 1", "ignored", "cron", "nœud 1"),
    ],
)
def test_the_url_and_the_audit_name_the_group(gateway, suffix, audit, job, instance):
    Gateway(gateway + suffix).push(audit, METRICS)
    (sample,) = held(gateway, "run_success")
    assert sample.labels == {"job": job, "instance": instance}


def test_a_gateway_with_a_prefix_and_a_password(tmp_path):
    (tmp_path / "web.yml").write_text(json.dumps({"basic_auth_users": {"me": PASSWORD_HASH}}))
    with pushgateway(tmp_path, "--web.config.file=web.yml", "--web.route-prefix=/push") as address:
        Gateway(f"http://me:p%40ss%2Fword@{address}/push").push("audit", METRICS)
        with pytest.raises(OSError, match="answered 401"):
            Gateway(f"http://me:wrong@{address}/push").push("audit", METRICS)
        with pytest.raises(OSError, match="answered 404"):
            Gateway(f"http://me:p%40ss%2Fword@{address}").push("audit", METRICS)


def test_a_refusal_comes_with_the_gateways_reason(gateway):
    Gateway(gateway).push("first", [UnknownMetricFamily("fleetcheck_run_success", "", 1)])
    with pytest.raises(OSError, match="answered 400: pushed metrics are invalid"):
        Gateway(gateway).push("second", METRICS)


@pytest.mark.parametrize(
    "url", ["", "ftp://host", "http://", "host:0", "host:port", "a..b", "[::1"]
)
def test_an_unusable_url_is_refused_before_the_audit(url):
    with pytest.raises(UsageError, match="--push takes"):
        Gateway(url)


def test_a_redirect_is_an_error_and_is_not_followed():
    paths = []

    class Redirect(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(OSError, match="answered 307"):
            Gateway(f"127.0.0.1:{server.server_port}?tenant=1").push("a b", METRICS)
    assert paths == ["/metrics/job/fleetcheck/instance@base64/YSBi?tenant=1"]
