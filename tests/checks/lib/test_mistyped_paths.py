from pathlib import Path

import pytest

from fleetcheck.checks.host.paths import Paths
from fleetcheck.checks.model.checkpoint.check import Checkpoint
from tests.support.observing import observe


@pytest.mark.parametrize(
    ("path", "cause", "hint"),
    [
        ("$MODEL", "$MODEL is not expanded", '"${MODEL}"'),
        ("/models/$NAME/main", "$NAME is not expanded", '"${NAME}"'),
        ("/models/$(NAME)", "$(NAME) was never filled in", '"${NAME}"'),
        ("{{ .Values.model }}", "{{ .Values.model }} was never filled in", '"${NAME}"'),
        ("s3://bucket/model", "s3:// is a URL", "downloads or mounts"),
        ("https://example.org/a/b", "https:// is a URL", "downloads or mounts"),
    ],
)
def test_the_spec_is_blamed_and_not_the_node(path, cause, hint):
    for check in (Checkpoint(path=Path(path)), Paths(readable=(Path(path),))):
        (finding,) = observe(check).findings
        assert cause in finding.message
        assert hint in finding.hint
        assert (finding.action, finding.subject) == ("fix_spec", path)


def test_a_folder_may_really_have_a_dollar_in_its_name(tmp_path):
    (tmp_path / "$MODEL").mkdir()
    assert observe(Paths(readable=(tmp_path / "$MODEL",))).codes == []
