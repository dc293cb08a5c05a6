"""`endpoint` against the real llama-server."""

import os
import signal
import time

import pytest
from gguf import GGMLQuantizationType

from fleetcheck.checks.serving.endpoint import probe
from fleetcheck.checks.serving.endpoint.check import Endpoint
from fleetcheck.checks.serving.endpoint.client import Client
from fleetcheck.checks.serving.endpoint.probe import Prompt
from fleetcheck.checks.serving.endpoint.server import find_model
from tests.support.fleets import blamed, judged
from tests.support.llama_server import WRONG_ROPE, llama_server, write_smollm2
from tests.support.observing import observe

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama-server")]
ENTRY = {"check": "endpoint", "url": "127.0.0.1"}


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    """Two layers, and one weight that is NaN."""
    path = tmp_path_factory.mktemp("nan") / "nan.gguf"
    return write_smollm2(path, GGMLQuantizationType.F32, layers=2, nan=True)


def test_a_fluent_but_wrong_model_is_caught_and_a_loaded_replica_is_not(tmp_path, monkeypatch):
    # Each token is slow on one core, and half of them are enough to tell the models apart.
    monkeypatch.setattr(probe, "_MAX_TOKENS", 4)
    model = write_smollm2(tmp_path / "smol.gguf")
    with llama_server(model, "-np", "4") as server:
        prompts = (Prompt(prompt="The capital of France is", expect="paris", max_tokens=2),)
        idle = observe(Endpoint(url=f"{server.url}/v1", context=512, prompts=prompts, wait=120))
        with server.traffic(clients=1, prompt_words=60, max_tokens=16):
            loaded = observe(Endpoint(url=server.url, chat=False, wait=120))
    assert (idle.codes, loaded.codes) == ([], [])
    assert idle.summary == "smol.gguf answers on llama.cpp, with a context of 512"
    assert idle.value("time_to_first_token") > 0 < idle.value("decode_speed")

    with llama_server(model, "-np", "4", *WRONG_ROPE) as server:
        wrong = observe(Endpoint(url=server.url, context=2048, chat=False, wait=120))
    # The slots share the context.
    assert wrong.codes == ["endpoint.short_context"]
    wrong.observations.remove(wrong.findings[0])

    seen = {"idle": idle.observations, "loaded": loaded.observations}
    good = judged(seen, ENTRY)
    assert good.passed
    assert not blamed(good, "fleet.fingerprint")
    report = judged(seen | {"wrong": wrong.observations}, ENTRY)
    assert list(blamed(report, "fleet.fingerprint")) == ["wrong"]
    assert judged({"idle": wrong.observations}, ENTRY, baseline=good).verdict == "fail"
    assert judged({"idle": loaded.observations}, ENTRY, baseline=good).passed


def test_a_nan_weight_and_then_a_frozen_process_and_then_a_dead_one(spoiled):
    with llama_server(spoiled) as server:
        finding = observe(Endpoint(url=server.url)).finding("endpoint.bad_logprobs")
        assert "8 of 8 logprobs are null" in finding.message
        server.process.send_signal(signal.SIGSTOP)
        assert observe(Endpoint(url=server.url, wait=0.5)).codes == ["endpoint.hung"]
    assert observe(Endpoint(url=server.url)).codes == ["endpoint.unreachable"]


def test_a_server_that_is_loading_is_not_judged(tmp_path):
    # Opening a pipe blocks, so it loads for ever.
    os.mkfifo(model := tmp_path / "slow.gguf")
    with llama_server(model, until_status=503) as server:
        observed = observe(Endpoint(url=server.url))
    assert (observed.status, observed.codes) == ("error", ["endpoint.not_ready"])


@pytest.mark.parametrize("flags", [("--metrics",), ()], ids=["metrics", "slots"])
def test_a_full_queue_is_no_fault_and_no_pass(spoiled, flags):
    with llama_server(spoiled, "-np", "1", *flags) as server, server.traffic(12, 1, 2000):
        time.sleep(0.3)
        observed = observe(Endpoint(url=server.url, wait=3))
    assert (observed.status, observed.codes) == ("error", ["endpoint.busy"])
    assert "1 running" in observed.findings[0].message


def test_a_burst_that_leaves_connections_without_a_thread_is_no_hang(spoiled):
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with llama_server(spoiled, "-np", "1") as server:
        # While it is stopped, the connections pile up, and it then takes them all at once.
        server.process.send_signal(signal.SIGSTOP)
        burst = [Client(server.url, "", 60).send("/v1/completions", body) for _ in range(60)]
        while not all(request.connected or request.ended for request in burst):
            time.sleep(0.01)
        server.process.send_signal(signal.SIGCONT)
        assert find_model(Client(server.url, "", 3), None).name == "nan.gguf"
