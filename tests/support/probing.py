"""Runs `endpoint` against a stand-in, and builds the replies of its `faults`."""

from fleetcheck.checks.serving.endpoint.check import Endpoint
from tests.support.model_servers import standing_in
from tests.support.observing import observe

MODELS, COMPLETIONS, CHAT = "/v1/models", "/v1/completions", "/v1/chat/completions"


def probe(options=None, **settings):
    with standing_in(**settings) as server:
        return observe(Endpoint(url=server.url, **options or {}))


def erring(status, message):
    return lambda handler, _: handler.error(status, message)


def replying(*reply, **headers):
    return lambda handler, _: handler.reply(*reply, **headers)


def streaming(*pieces):
    return lambda handler, _: handler.stream(pieces)


def writing(data):
    return lambda handler, _: handler.wfile.write(data)


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}
