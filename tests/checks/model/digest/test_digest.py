import codecs
import hashlib
import os
import shutil
import time
from pathlib import Path

import pytest

from fleetcheck.checks.model._reading.pacing import Throttle
from fleetcheck.checks.model.digest.check import Digest
from tests.support.needs import hub_model
from tests.support.observing import observe
from tests.support.raw_weights import halve, patch, trained, write_gguf, write_safetensors

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
SUMS = Path("SHA256SUMS")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def sums(folder, names):
    return "".join(f"{sha256(folder / name)}  {name}\n" for name in names)


def digest(path, **options):
    return observe(Digest(path=path, **options))


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    write_safetensors(folder / FIRST, {"a": trained(600, 1024)})
    write_safetensors(folder / SECOND, {"b": trained(64, 64)})
    (folder / "config.json").write_text("{}")
    (folder / "README.md").write_text("A model.")
    (folder / SUMS).touch()
    (folder / SUMS).write_text(sums(folder, sorted(os.listdir(folder))))
    return folder


def test_a_true_copy_passes(model):
    observed = digest(model, manifest=SUMS)
    assert (observed.status, observed.not_checked) == ("pass", [])
    assert "4 as expected" in observed.summary


def test_a_manifest_may_have_a_byte_order_mark_and_names_that_are_not_utf_8(model):
    name = os.fsdecode(b"caf\xe9.json")
    (model / name).write_text("{}")
    (model / SUMS).write_bytes(codecs.BOM_UTF8 + os.fsencode(sums(model, [FIRST, SECOND, name])))
    observed = digest(model, manifest=SUMS)
    assert (observed.status, "3 as expected" in observed.summary) == ("pass", True)


@pytest.mark.parametrize("offset", [0, 1_100_000], ids=["header", "data"])
def test_one_changed_byte_fails(model, offset):
    expected = sha256(model / FIRST)
    patch(model / FIRST, offset, b"\x01")
    finding = digest(model, manifest=model / SUMS).finding("digest.mismatch")
    assert (finding.subject, finding.severity) == (FIRST, "fail")
    assert expected in finding.message
    assert sha256(model / FIRST) in finding.message


@pytest.mark.parametrize(("name", "status"), [(SECOND, "fail"), ("README.md", "warn")])
def test_a_listed_file_is_missing(model, name, status):
    (model / name).unlink()
    observed = digest(model, manifest=SUMS)
    assert (observed.status, observed.finding("digest.missing").subject) == (status, name)


def test_a_missing_shard_fails_without_a_manifest_and_leaves_no_fingerprint(model):
    (model / SECOND).unlink()
    observed = digest(model)
    assert (observed.codes, observed.facts) == (["checkpoint.missing"], {})


def test_a_shard_that_the_manifest_omits_warns(model):
    (model / SUMS).write_text(sums(model, [FIRST]))
    observed = digest(model, manifest=SUMS)
    assert (observed.status, observed.finding("digest.unlisted").subject) == ("warn", SECOND)


@pytest.mark.parametrize("content", [None, "<html>", f"{'0' * 64}  other.gguf\n"])
def test_an_unusable_manifest_is_an_error(model, tmp_path, content):
    if content:
        (tmp_path / "sums").write_text(content)
    observed = digest(model, manifest=tmp_path / "sums")
    assert (observed.status, observed.codes) == ("error", ["digest.bad_manifest"])


def test_one_gguf_needs_none_of_the_other_files_in_its_manifest(tmp_path):
    path = write_gguf(tmp_path / "q4.gguf", {"a": trained(8, 8)})
    (tmp_path / SUMS).write_text(sums(tmp_path, ["q4.gguf"]) + f"{'0' * 64}  q8.gguf\n")
    assert digest(path, manifest=SUMS).status == "pass"


def test_without_a_reference_there_is_still_a_fingerprint(model):
    observed = digest(model)
    lines = sums(model, ["config.json", FIRST, SECOND])
    assert observed.facts["fingerprint"] == hashlib.sha256(lines.encode()).hexdigest()
    assert observed.status == "pass"
    assert "no reference" in observed.not_checked[0].reason


def test_the_fingerprint_follows_content_and_ignores_clutter(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    (copy / "download.log").write_text("done")
    (copy / "README.md").unlink()
    assert digest(copy).facts == digest(model, manifest=SUMS).facts | {"has_reference": False}
    (copy / "config.json").write_text("{ }")
    assert digest(copy).facts["fingerprint"] != digest(model).facts["fingerprint"]


@pytest.mark.slow
def test_a_real_hub_cache_is_its_own_reference():
    observed = digest(hub_model())
    assert (observed.status, observed.not_checked) == ("pass", [])


def test_blobs_are_compared_with_their_names(model, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    git_name = hashlib.sha1(b"blob 2\0{}").hexdigest()
    for name, blob in ((FIRST, sha256(model / FIRST)), ("config.json", git_name)):
        (model / name).rename(blobs / blob)
        (model / name).symlink_to(blobs / blob)
    assert digest(model).status == "pass"

    patch(model / FIRST, 5000, b"\x01")
    (model / "config.json").write_text('{"edited": true}')
    found = {finding.subject: finding.severity for finding in digest(model).findings}
    assert found == {FIRST: "fail", "config.json": "warn"}


@pytest.mark.parametrize(("age", "status"), [(-60, "fail"), (60, "pass")])
def test_a_downloads_record_counts_until_the_file_is_replaced(model, age, status):
    records = model / ".cache" / "huggingface" / "download"
    records.mkdir(parents=True)
    (records / f"{FIRST}.metadata").write_text(f"{'c' * 40}\n{'0' * 64}\n{time.time() - age}\n")
    assert digest(model).status == status


def test_a_file_that_shrinks_is_a_finding(model, monkeypatch):
    def shrink_at_the_first_large_read(_, nbytes):
        if nbytes == 1 << 20:
            halve(model / FIRST)

    monkeypatch.setattr(Throttle, "wait_for", shrink_at_the_first_large_read)
    observed = digest(model)
    assert (observed.finding("checkpoint.changed").subject, observed.facts) == (FIRST, {})


def test_the_rate_is_held(model):
    assert digest(model, max_read_rate=5e6).value("read") <= 5e6
