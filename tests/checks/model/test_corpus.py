"""Every labelled case gets its verdict from `checkpoint` and `model`."""

import pytest

from tests.support.checkpoints import safetensors_cases
from tests.support.checkpoints.gguf_cases import gguf_cases
from tests.support.checkpoints.judging import check_files, check_model, said


@pytest.mark.parametrize(
    "cases",
    [
        safetensors_cases.healthy_safetensors,
        safetensors_cases.broken_safetensors_files,
        safetensors_cases.broken_safetensors_models,
        gguf_cases,
    ],
)
def test_damage_is_named_and_nothing_else_is_refused(tmp_path, cases):
    wrong = {}
    for case in cases():
        seen = check_files(tmp_path / case.name, case.files, case.entry)
        seen.observations += check_model(tmp_path / case.name / case.entry).observations
        if case.expect == "fail" and case.depth == "headers":
            right = seen.status == "fail" and case.names in said(seen)
        else:
            right = not seen.findings
        if not right:
            wrong[case.name] = said(seen)
    assert wrong == {}
