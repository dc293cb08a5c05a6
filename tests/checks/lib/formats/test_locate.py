import pytest

from fleetcheck.checks.lib.formats.locate import hub_cache, locate, locate_folder, parse_hub_id
from fleetcheck.checks.observations import FindingError
from tests.support.checkpoints.trees import Symlink, write_tree
from tests.support.needs import SMOL_LM, hub_model

OLD, NEW = "a" * 40, "b" * 40
GGUFS = (
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.BF16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "small-Q2_K.gguf",
    "large-Q2_K.gguf",
)


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    files = {"refs/main": f"{NEW}\n".encode(), "refs/refs/pr/1": OLD.encode(), "blobs/x": b""}
    files |= {f"snapshots/{OLD}/config.json": b"{}"}
    files |= {
        f"snapshots/{NEW}/{name}": Symlink(str(tmp_path) + "/models--org--m/blobs/x")
        for name in GGUFS
    }
    return write_tree(tmp_path / "models--org--m", files) / "snapshots"


@pytest.mark.parametrize(
    ("model", "found"),
    [
        ("org/m", NEW),
        ("org/m@main", NEW),
        (f"org/m@{OLD}", OLD),
        ("org/m@aaaaaaa", OLD),
        ("org/m@refs/pr/1", OLD),
        ("org/m:Q4_K", f"{NEW}/m-Q4_K.gguf"),
        ("org/m:q4_k_m", f"{NEW}/m-Q4_K_M.gguf"),
        ("org/m:UD-Q4_K_M", f"{NEW}/m-UD-Q4_K_M.gguf"),
        ("org/m@main:F16", f"{NEW}/m.f16.gguf"),
        ("org/m:Q8_0", f"{NEW}/Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_hub_id_resolves_in_the_cache(snapshots, model, found):
    assert locate(model) == snapshots / found


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        ("org/other", "missing", "nor a model in its hub cache"),
        ("org/m@v2", "missing", f"no snapshot of revision v2; it lists main, refs, {OLD}"),
        ("org/m:Q6_K", "missing", "no Q6_K file; it has"),
        ("org/m:Q2_K", "ambiguous", "large-Q2_K.gguf, small-Q2_K.gguf"),
        ("/no/such/model", "missing", "does not exist"),
        ("models/m.gguf", "missing", "does not exist"),
    ],
)
def test_what_is_not_there_is_explained(snapshots, model, code, words):
    with pytest.raises(FindingError, match=words) as refused:
        locate(model)
    assert refused.value.finding.code == f"checkpoint.{code}"


def test_a_path_wins_over_a_hub_id(snapshots, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path / "here", {"org/m/config.json": b"{}"}))
    assert locate("org/m") == tmp_path / "here/org/m"


def test_a_repository_s_cache_folder_and_a_file_lead_to_the_snapshot(snapshots):
    assert locate(snapshots.parent) == locate_folder("org/m:Q4_K") == snapshots / NEW


def test_the_cache_follows_the_hub_library_s_variables(monkeypatch):
    names = ("XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, cache in zip(names, ("/0/huggingface/hub", "/1/hub", "/2", "/3"), strict=True):
        monkeypatch.setenv(name, cache[:2])
        assert str(hub_cache()) == cache


def test_it_finds_what_the_hub_library_downloaded():
    downloaded = hub_model()
    assert locate(SMOL_LM) == downloaded


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpt2", ("gpt2", None, None)),
        ("org/m@refs/pr/1:UD-Q4_K_M", ("org/m", "refs/pr/1", "UD-Q4_K_M")),
        ("models/m.GGUF", None),
        ("/models/m", None),
        ("a/b/c", None),
    ],
)
def test_hub_ids_are_told_from_paths(text, parts):
    assert parse_hub_id(text) == parts
