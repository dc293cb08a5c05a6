"""The few requests that `ops` makes of a model hub."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

import requests
from huggingface_hub import get_token

from fleetcheck.coordinator.errors import UnreachableError, UsageError

_TIMEOUT_SECONDS = 30
_MOST_LISTING_BYTES = 64 << 20
_CHUNK = 1 << 14
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-[0-9]+/([0-9]{1,19})")
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


@dataclass(frozen=True)
class Part:
    """Some bytes of a file, and the size of the whole."""

    data: bytes
    file_size: int


class Repository:
    """One revision of a repository, at HF_ENDPOINT or the public hub."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        # requests drops the token when a redirect leads to another host.
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"
        if token := get_token():
            self._session.headers["Authorization"] = f"Bearer {token}"

    def list_files(self) -> list[str]:
        """Also pins the commit, so that every later range is of the same files."""
        revision = f"/revision/{quote(self._revision, safe='')}" if self._revision else ""
        with self._get(f"api/models/{self.name}{revision}", self.name) as response:
            body = self._read(response, 0, _MOST_LISTING_BYTES)
        try:
            listing = json.loads(body)
            names = [str(entry["rfilename"]) for entry in listing["siblings"]]
        except (ValueError, LookupError, TypeError) as error:
            raise UnreachableError(f"the hub gave no list of files for {self.name}") from error
        self._revision = str(listing.get("sha") or self._revision or "")
        return names

    def fetch(self, file: str, start: int, count: int) -> Part:
        """Up to `count` bytes. From a server that ignores the range, no more than that is read."""
        path = f"{self.name}/resolve/{quote(self._revision or 'main', safe='')}/{quote(file)}"
        wanted = {"Range": f"bytes={start}-{start + count - 1}"}
        with self._get(path, f"{file} in {self.name}", wanted) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return Part(b"", start)
            first, size = _extent(response)
            data = self._read(response, start - first, count) if first <= start else b""
        if size is None and len(data) < count:
            size = start + len(data)
        if size is None or len(data) != min(count, size - start):
            raise UnreachableError(f"the hub did not send the bytes of {file} that were asked for")
        return Part(data, size)

    def _get(
        self, path: str, what: str, headers: dict[str, str] | None = None
    ) -> requests.Response:
        try:
            response = self._session.get(
                f"{self._endpoint}/{path}", headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
            )
        except requests.RequestException as error:
            raise self._unreachable(error) from error
        status = response.status_code
        if response.ok or status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return response
        response.close()
        if status in _REFUSALS:
            raise UsageError(
                f"{what} is not a path here, and the hub answers {status} {response.reason}\n"
                "fix: correct the name; for a private or gated model, set HF_TOKEN"
            )
        raise UnreachableError(f"the hub answers {status} {response.reason} for {what}")

    def _read(self, response: requests.Response, skip: int, count: int) -> bytes:
        body = bytearray()
        try:
            for chunk in response.iter_content(_CHUNK):
                body += chunk
                if len(body) > skip + count:
                    break
        except requests.RequestException as error:
            raise self._unreachable(error) from error
        return bytes(body[skip : skip + count])

    def _unreachable(self, error: BaseException) -> UnreachableError:
        # The outer errors repeat the address, which may hold a password or a signature.
        while cause := error.__cause__ or error.__context__:
            error = cause
        return UnreachableError(
            f"{self.name} is not a path here, and the hub cannot be reached: {error}\n"
            "fix: check the network and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 to use the local cache"
        )


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where in the file the body starts, and the file's size if the server tells."""
    if match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        return int(match[1]), int(match[2])
    length = response.headers.get("Content-Length", "")
    whole = response.status_code == HTTPStatus.OK and length.isdecimal()
    return 0, int(length) if whole else None
