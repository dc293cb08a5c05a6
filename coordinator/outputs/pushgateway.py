"""Sends one audit's metrics to a Prometheus Pushgateway."""

from __future__ import annotations

import base64
import socket
from urllib.parse import quote, unquote, urlsplit

from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.fleet.base import EMBEDDED_VIA
from fleetcheck.coordinator.report.model import Report

_TIMEOUT = 15.0


def instance_of(report: Report) -> str:
    """A push replaces its instance, so audits that cover different things must not share one."""
    filters = report.filters
    parts = [report.name]
    if "--local" in report.command or report.via == EMBEDDED_VIA:
        parts.append(f"on {socket.gethostname()}")
    parts += [f"level {filters.level.value}"] if filters.level else []
    parts += [f"only {','.join(filters.only)}"] if filters.only else []
    parts += [f"nodes {','.join(filters.nodes)}"] if filters.nodes else []
    return " ".join(parts)


class Gateway:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            # As the socket will, but before the audit has run.
            (parts.hostname or "").encode("idna")
        except ValueError:
            usable = False
        if not usable:
            raise UsageError("--push takes a Pushgateway's URL, such as http://HOST:9091")
        path = quote(parts.path.rstrip("/"), safe="/%@=:+", errors="surrogateescape")
        self._grouped = "/metrics/job" in path
        # People paste the address that Prometheus scrapes.
        path = path if self._grouped else path.removesuffix("/metrics")
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._query = parts.query and f"?{quote(parts.query, safe='%&=+/')}"
        self._headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def push(self, audit: str, metrics: str) -> None:
        """Replace all that this audit pushed before, so cleared findings go. Raises OSError."""
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        url = self._url
        if not self._grouped:
            instance = base64.urlsafe_b64encode(audit.encode()).decode() or "="
            url += f"/metrics/job/fleetcheck/instance@base64/{instance}"
        request = Request(url + self._query, metrics.encode(), self._headers, method="PUT")
        try:
            urlopen(request, timeout=_TIMEOUT).close()
        except HTTPError as error:
            said = error.read(300).decode(errors="replace").strip()
            raise OSError(f"{self._url} answered {error.code}: {said}") from None
        except (OSError, HTTPException, UnicodeError) as error:
            raise OSError(f"{self._url}: {getattr(error, 'reason', error)}") from None
