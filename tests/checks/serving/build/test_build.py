import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from fleetcheck.checks.serving.build import environment
from fleetcheck.checks.serving.build.check import Build
from tests.support.cli import run_local
from tests.support.extensions import c_project, helper_wheel, prebuilt
from tests.support.needs import program
from tests.support.observing import observe


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    program("gcc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)


def build(source, module="quickmath", **options):
    return observe(Build(source=str(source), module=module, **options))


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_later_check_uses_what_was_built(tmp_path):
    project = c_project(tmp_path / "project", init="import yaml  # a serving package")
    after = {"python": "built:math", "level": "deep"}
    ran = run_local(
        tmp_path,
        {"check": "build", "name": "math", "source": str(project), "module": "quickmath"},
        {"check": "imports", "names": ["quickmath:answer"], **after},
    )
    assert ran.code == 0, ran.stdout
    assert ran.result("math")["facts"]["version"] == "1.2.3"
    assert ran.result("math")["facts"]["backends"] == ["cpu"]
    assert ran.result("imports")["status"] == "pass"
    assert "native.c" in Path(ran.result("math")["facts"]["log"]).read_text()


@pytest.mark.slow
def test_nothing_outside_the_environment_changes(tmp_path, monkeypatch):
    """It rebuilds one of the serving packages, with pip told to install elsewhere."""
    project = c_project(tmp_path / "repo" / "project", name="iniconfig")
    (project / "README").rename(tmp_path / "repo/README")
    (project / "README").symlink_to("../README")
    (tmp_path / "pip.conf").write_text(f"[install]\ntarget = {tmp_path}/elsewhere\nuser = true\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    serving, before = version("iniconfig"), listing(tmp_path / "repo")

    seen = build(project, "iniconfig", jobs=3, require=("cpu",))

    assert (seen.status, seen.facts["version"]) == ("pass", "1.2.3"), seen.findings
    assert version("iniconfig") == serving
    assert listing(tmp_path / "repo") == before
    assert not (tmp_path / "elsewhere").exists()
    assert "MAX_JOBS is 3" in Path(seen.facts["log"]).read_text()


@pytest.mark.slow
def test_an_extra_package_does_not_replace_the_serving_one(tmp_path):
    serving = tmp_path / "serving"
    python = environment.create(serving)
    shutil.unpack_archive(helper_wheel(tmp_path, "1"), environment.packages(serving), "zip")
    before = listing(environment.packages(serving))
    project = prebuilt(tmp_path, init="import helper; assert helper.version == 2")
    entry = {"check": "build", "source": str(project), "module": "quickmath", "python": str(python)}
    ran = run_local(tmp_path, {**entry, "extra_packages": [str(helper_wheel(tmp_path, "2"))]})
    assert ran.code == 0, ran.stdout
    assert listing(environment.packages(serving)) == before


@pytest.mark.slow
def test_a_compile_error_is_shown_and_the_log_kept(tmp_path):
    log = tmp_path / "logs/build.log"
    seen = build(c_project(tmp_path / "project", answer="undeclared_name"), log=log)
    finding = seen.finding("build.failed")
    assert "undeclared_name" in finding.message
    assert "not a problem with pip" not in finding.message
    assert str(log) in finding.hint
    assert "undeclared_name" in log.read_text()


@pytest.mark.slow
def test_a_gpu_backend_that_silently_did_not_build_fails(tmp_path):
    program("nvcc")
    project = c_project(tmp_path / "project", kernel="__global__ void k() { no_such_call(); }")
    seen = build(project, require=("cuda",))
    assert seen.facts["backends"] == ["cpu"]
    assert "no_such_call" in seen.finding("build.missing_backend").message


@pytest.mark.slow
def test_a_gpu_backend_from_a_git_url_is_found_in_the_binary(tmp_path):
    program("nvcc")
    project = c_project(tmp_path / "project", kernel="__global__ void k() {}")
    git = [program("git"), "-C", project, "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *command], check=True)
    seen = build(project.as_uri(), require=("cuda",))
    assert (seen.status, seen.facts.get("backends")) == ("pass", ["cpu", "cuda"]), seen.findings


@pytest.mark.slow
def test_the_backends_that_the_module_reports_override_its_files(tmp_path):
    init = "check_backends = lambda: {'cpu': False, 'vulkan': True}"
    seen = build(prebuilt(tmp_path, init=init), require=("cpu", "vulkan"))
    assert seen.facts["backends"] == ["vulkan"]
    assert "cannot be used" in seen.finding("build.missing_backend").message


@pytest.mark.slow
def test_a_crash_on_import_fails(tmp_path):
    seen = build(prebuilt(tmp_path, init="import os; os.abort()"))
    assert "SIGABRT" in seen.finding("build.import_failed").message


@pytest.mark.slow
def test_a_module_of_the_serving_environment_is_not_taken_for_the_build(tmp_path):
    assert build(prebuilt(tmp_path, init=""), "yaml").codes == ["build.wrong_module"]


@pytest.mark.slow
def test_a_missing_build_backend_could_not_be_checked(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pyproject.toml").write_text(
        "[build-system]\nrequires = ['absent-backend']\nbuild-backend = 'absent_backend'\n"
    )
    seen = build(tmp_path / "project")
    assert seen.status == "error"
    assert "extra_packages" in seen.finding("build.cannot_start").hint


@pytest.mark.parametrize(("name", "said"), [("gone", "No such file"), (".", "neither")])
def test_a_folder_that_is_no_project_fails(tmp_path, name, said):
    assert said in build(tmp_path / name).finding("build.no_source").message


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"source": "--index-url=x"}, "not a folder"),
        ({"source": ""}, "not a folder"),
        ({"module": "a b"}, "not a name"),
        ({"jobs": 0}, "at least 1"),
        ({"extra_packages": ("--target=/usr",)}, "not pip's options"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(ValueError, match=said):
        Build(**{"source": "numpy", "module": "numpy", **options})
