import gzip

import pytest

from fleetcheck.checks.observations import FindingError
from tests.support.checkpoints.raw import (
    gguf_bytes,
    parse_gguf,
    parse_safetensors,
    safetensors_bytes,
)

IMPOSTORS = {
    "Git LFS pointer to 1,234 bytes": b"version https://git-lfs.github.com/spec/v1\nsize 1234\n",
    "HTML page titled 'Sign in'": b"\n<!DOCTYPE html>\n<head><title>Sign in</title></head>",
    "text that starts 'Entry not found'": b"Entry not found",
    "AccessDenied": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "Invalid credentials": b'{"error":"Invalid credentials"}',
    "all zeros": bytes(10_000),
    "empty": b"",
    "gzip": gzip.compress(b"weights"),
    "zip archive": b"PK\x03\x04" + bytes(40),
    "link that was copied as text": b"../../blobs/" + b"ab" * 32,
}


@pytest.mark.parametrize("parse", [parse_safetensors, parse_gguf])
@pytest.mark.parametrize("words", IMPOSTORS)
def test_it_says_what_a_file_really_is(parse, words):
    with pytest.raises(FindingError, match=words):
        parse(IMPOSTORS[words])


def test_each_format_recognises_the_other():
    with pytest.raises(FindingError, match="is a GGUF file, not a safetensors file"):
        parse_safetensors(gguf_bytes())
    with pytest.raises(FindingError, match="is a safetensors file, not a GGUF file"):
        parse_gguf(safetensors_bytes({"__metadata__": {}}))


def test_a_header_length_that_looks_like_a_signature_is_no_impostor():
    # This length starts with the three bytes that open a gzip archive.
    assert not parse_safetensors(safetensors_bytes(b"{}".ljust(0x088B1F))).findings
