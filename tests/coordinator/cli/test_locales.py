"""Names with accents work in every locale, even if Python's UTF-8 mode is off."""

import json

import pytest

from tests.support.cli import fleetcheck

pytestmark = pytest.mark.slow

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SPEC = """
checks:
  - {check: paths, name: écriture, readable: ["${FOLDER}"]}
  - {check: command, name: leak, run: 'echo "größe $DB_PASSWORD"; false', severity: warn}
"""


@pytest.mark.parametrize("locale", [{"LC_ALL": "POSIX"}, ASCII], ids=["POSIX", "ASCII"])
def test_paths_arguments_and_variables(tmp_path, locale):
    (folder := tmp_path / "modèle").mkdir()
    (spec := folder / "spéc.yaml").write_text(SPEC, encoding="utf-8")
    env = {**locale, "FOLDER": str(folder), "DB_PASSWORD": "très-secret", "TMPDIR": str(folder)}
    flags = ("--local", "--only", "écriture,leak", "--json", folder / "résultat.json")
    ran = fleetcheck("run", spec, *flags, env=env, cwd=folder)
    assert ran.code == 0, ran.stdout + ran.stderr
    assert "größe [redacted]" in ran.stdout
    report = json.loads((folder / "résultat.json").read_bytes())
    assert (report["name"], report["command"][2]) == ("spéc", str(spec))
    assert fleetcheck("report", folder / "résultat.json", env=env).stdout == ran.stdout


def test_the_model_argument(tmp_path):
    (model := tmp_path / "modèle").mkdir()
    flags = ("--local", "--model", "modèle", "--only", "checkpoint")
    ran = fleetcheck("run", *flags, env=ASCII, cwd=tmp_path)
    assert (ran.code, str(model) in ran.stdout) == (1, True), ran.stdout + ran.stderr
