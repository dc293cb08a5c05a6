"""Every labelled case gets its verdict from `checkpoint`, `model` and `weights`."""

import pytest

from fleetcheck.checks.model.weights.check import Weights
from tests.support.checkpoints import safetensors_cases
from tests.support.checkpoints.gguf_cases import gguf_cases
from tests.support.checkpoints.judging import check_files, check_model, messages
from tests.support.observing import observe

pytestmark = pytest.mark.slow


CORPUS = (
    safetensors_cases.healthy_safetensors,
    safetensors_cases.broken_safetensors_files,
    safetensors_cases.broken_safetensors_models,
    gguf_cases,
)


def test_damage_is_named_and_nothing_else_is_refused(tmp_path):
    wrong, scanned = {}, 0
    for case in (case for cases in CORPUS for case in cases()):
        seen = check_files(tmp_path / case.name, case.files, case.entry)
        seen.observations += check_model(tmp_path / case.name / case.entry).observations
        if case.expect == "fail" and case.depth == "headers":
            right = seen.status == "fail" and case.names in messages(seen)
        else:
            right = not seen.findings
        if not right:
            wrong[case.name] = messages(seen)
        if case.expect == "pass" or case.depth == "values":
            scanned += 1
            values = observe(Weights(path=tmp_path / case.name / case.entry))
            if values.status != case.expect or (case.names or "") not in messages(values):
                wrong[f"{case.name}, values"] = messages(values)
    assert wrong == {}
    assert scanned >= 20
