import importlib.metadata
import json
import shutil
import sys

import pytest

from fleetcheck.checks.host.packages.check import Packages
from tests.support.observing import observe


def install(folder, version, code="raise SystemExit('must not be imported')"):
    info = folder / f"demo_lib-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: Demo-Lib\nVersion: {version}\n")
    (info / "RECORD").write_text("demo_lib/__init__.py,,\n")
    source(folder, code)
    return info


def source(folder, code):
    (folder / "demo_lib").mkdir(parents=True, exist_ok=True)
    (folder / "demo_lib/__init__.py").write_text(code)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the check with `first`, then `second`, at the front of the import path."""

    def run(wanted):
        for name in ("second", "first"):
            monkeypatch.syspath_prepend(tmp_path / name)
        return observe(Packages(require={"demo-lib": wanted}))

    return run


@pytest.mark.parametrize(
    ("installed", "wanted", "status"),
    [
        ("2.13.0+cu130", "2.13.0+cu130", "pass"),
        ("2.13.0+cpu", "2.13.0+cu130", "fail"),
        ("2.13.0", "2.13.0+cu130", "fail"),
        ("2.13.0+cu130", "2.13.0", "pass"),
        ("2.10.0", "2.10", "pass"),
        ("2.1.0", "2.10", "fail"),
        ("2.10.3", "2.10.*", "pass"),
        ("5.17.0", ">=5.17,<6", "pass"),
        ("6.0.0", ">=5.17,<6", "fail"),
        ("5.18.0.dev0", ">=5.17,<6", "pass"),
        ("custom-build", ">=1", "fail"),
        ("custom-build", "*", "pass"),
        ("1.0", None, "pass"),
    ],
)
def test_pins_and_ranges(tmp_path, check, installed, wanted, status):
    install(tmp_path / "first", installed)
    observed = check(wanted)
    assert (observed.status, observed.facts["versions"]) == (status, {"demo-lib": installed})


def test_a_missing_package_names_the_interpreter(check):
    assert sys.executable in check("1.0").finding("packages.missing").message


def test_the_copy_that_comes_first_is_judged(tmp_path, check):
    install(tmp_path / "first", "1.0")
    install(tmp_path / "second", "2.0")
    assert "which hides 2.0" in check("2.0").finding("packages.version").message


def test_leftover_metadata_does_not_speak_for_another_copy(tmp_path, check):
    install(tmp_path / "first", "2.0")
    shutil.rmtree(tmp_path / "first/demo_lib")
    assert check("2.0").codes == ["packages.missing"]
    install(tmp_path / "second", "1.0")
    assert check("2.0").codes == ["packages.version"]


@pytest.mark.parametrize(
    ("code", "status"),
    [("__version__ = '1.0'", "fail"), ("__version__ = '2.0'", "warn"), ("", "error")],
)
def test_a_checkout_on_the_path_is_what_counts(tmp_path, check, code, status):
    source(tmp_path / "first", code)
    install(tmp_path / "second", "2.0")
    observed = check("2.0")
    assert (observed.status, observed.codes[0]) == (status, "packages.shadowed")


def test_an_editable_install_passes(tmp_path, check):
    info = install(tmp_path / "second", "2.0")
    shutil.rmtree(tmp_path / "second/demo_lib")
    source(tmp_path / "first", "")
    origin = {"url": (tmp_path / "first").as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    assert check("2.0").status == "pass"


def test_two_versions_in_one_folder_cannot_be_judged(tmp_path, check):
    install(tmp_path / "first", "1.0")
    install(tmp_path / "first", "2.0")
    observed = check("2.0")
    assert (observed.status, observed.codes) == ("error", ["packages.ambiguous"])


def test_every_package_of_this_real_environment_passes_its_own_version():
    names = {each.name for each in importlib.metadata.distributions()}
    require = {name: importlib.metadata.version(name) for name in names} | {"python": ">=3.10"}
    assert [f for f in observe(Packages(require=require)).findings if f.severity != "warn"] == []


def test_every_bad_requirement_is_named_at_once():
    with pytest.raises(ValueError, match=r"'a>=1' is not a package name.*b: 'latest'"):
        Packages(require={"a>=1": "", "b": "latest"})


def test_a_broken_install_never_passes(tmp_path, check):
    info = install(tmp_path / "first", "1.0")
    (info / "METADATA").write_text("")
    assert check("9.9").status == "error"
    (tmp_path / "first/demo_lib/__init__.py").unlink()
    assert check("1.0").codes == ["packages.missing"]


def test_a_package_installed_over_another_is_caught_but_a_patch_is_not(tmp_path, check):
    install(tmp_path / "first", "2.0", code="")
    assert check("2.0").status == "pass"
    other = tmp_path / "first/demo_cpu-1.0.dist-info"
    other.mkdir()
    (other / "METADATA").write_text("Name: demo-cpu\nVersion: 1.0\n")
    of_nothing = "47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"
    (other / "RECORD").write_text(f"demo_lib/__init__.py,sha256={of_nothing},0\n")
    assert "demo-cpu 1.0" in check("2.0").finding("packages.overwritten").message


def test_a_python_series_takes_any_of_its_releases():
    major, minor = sys.version_info[:2]
    assert observe(Packages(require={"python": f"{major}.{minor}"})).status == "pass"
    assert observe(Packages(require={"python": f"{major}.{minor + 1}"})).status == "fail"


def test_an_empty_version_is_refused():
    with pytest.raises(ValueError, match="the version is empty"):
        Packages(require={"torch": ""})
