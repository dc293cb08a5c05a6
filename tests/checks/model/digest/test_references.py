import hashlib
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.model.digest.references import parse_manifest, relative_entries
from tests.support.needs import program

DIGEST = "ab" * 32
PIECES = [DIGEST, " ", "*", "\\", "\n", "\r", "SHA256 (", ") = ", "#", "a/b", "..", "\0", "é"]


@pytest.mark.parametrize("flags", [[], ["--binary"], ["--tag"]])
def test_reads_what_sha256sum_writes(tmp_path, flags):
    names = ["plain", "two  words", "back\\slash", "new\nline", "(a) = b", " lead", "*star", "é"]
    for name in names:
        (tmp_path / name).write_text(name)
    written = subprocess.check_output([program("sha256sum"), *flags, *names], cwd=tmp_path)
    expected = {name: hashlib.sha256(name.encode()).hexdigest() for name in names}
    assert parse_manifest(os.fsdecode(written)) == expected


def test_tolerates_comments_capitals_and_windows_line_ends():
    assert parse_manifest(f"# made today\r\n\r\n{DIGEST.upper()}  ./a\r\n") == {"a": DIGEST}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "lists none"),
        (f"{DIGEST}  a\n{DIGEST[:32]}  b", "line 2 should be a SHA-256"),
        (f"{DIGEST}  a\n{'0' * 64}  a", "second, different digest"),
    ],
)
def test_says_what_is_wrong(text, words):
    with pytest.raises(ValueError, match=words):
        parse_manifest(text)


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
@pytest.mark.slow
def test_any_text_gives_digests_or_a_value_error(tail):
    try:
        digests = parse_manifest(f"{DIGEST}  first{tail}")
    except ValueError:
        return
    assert all(len(digest) == 64 and "\0" not in name for name, digest in digests.items())


@pytest.mark.parametrize(
    "prefix", ["", "llama/", "models/llama/", "/models/llama/", "/other/copy/"]
)
def test_entries_count_from_the_models_folder(prefix):
    listed = {f"{prefix}a": "1", f"{prefix}unet/b": "2"}
    assert relative_entries(Path("/models/llama"), ["a", "unet/b"], listed) == {
        "a": "1",
        "unet/b": "2",
    }


@pytest.mark.parametrize("own", ["a", "llama/a"])
def test_entries_outside_the_folder_are_dropped(own):
    listed = {own: "1", "../b": "2", "/elsewhere/c": "3"}
    assert relative_entries(Path("/models/llama"), ["a"], listed) == {"a": "1"}
