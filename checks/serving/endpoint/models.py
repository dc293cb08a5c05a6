"""What the server says that it serves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fleetcheck.checks.lib.text import some
from fleetcheck.checks.observations import Finding, FindingError
from fleetcheck.checks.serving.endpoint.client import Client, dig, items
from fleetcheck.checks.serving.endpoint.failures import bad_reply

MODELS = "/v1/models"
# By `owned_by`.
_SERVERS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}


@dataclass(frozen=True)
class ServedModel:
    name: str
    # What a request must say to get it.
    request_name: str
    server: str = "unknown"
    context: int | None = None
    # The size of its weights, if its name is only that of a file, and so says little.
    file_bytes: int | None = None


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 60 else None


def _names(card: Any) -> list[Any]:
    """`base:adapter` is SGLang's name for an adapter."""
    return [card["id"], *items(card, "aliases"), f"{card.get('parent')}:{card['id']}"]


def choose_model(client: Client, listing: Any, wanted: str | None) -> ServedModel:
    """The wanted model, or else the first that is loaded."""
    if not isinstance(dig(listing, "data"), list):
        raise FindingError(bad_reply(client, MODELS, "its reply is not a list of models"))
    cards = [card for card in listing["data"] if isinstance(dig(card, "id"), str)]
    # llama-server's router would load such a model for us, and unload another.
    cards = [card for card in cards if dig(card, "status", "value") != "unloaded"]
    card = next((card for card in cards if wanted is None or wanted in _names(card)), None)
    if card is None:
        served = some([client.shown(card["id"]) for card in cards]) or "no model"
        raise FindingError(
            Finding(
                "endpoint.wrong_model",
                subject=wanted or client.url,
                message=f"is not served; the server has {served}" if wanted else "serves no model",
                hint="start the server with that model or adapter, under that name",
            )
        )
    base = next((other for other in cards if other["id"] == card.get("parent")), card)
    server = _SERVERS.get(str(card.get("owned_by")), "unknown")
    name: str = wanted if wanted and wanted in items(card, "aliases") else card["id"]
    return ServedModel(
        name=name,
        # Given an adapter's bare name, SGLang would answer with the base model.
        request_name=f"{base['id']}:{name}" if server == "sglang" and base is not card else name,
        server=server,
        context=_count(base.get("max_model_len")) or _count(dig(base, "meta", "n_ctx")),
        file_bytes=_count(dig(base, "meta", "size")) if name.endswith(".gguf") else None,
    )
