"""Run by vLLM's own interpreter: gives its verdict on each question in a file, and its flags."""

import json
import sys
from pathlib import Path

from fleetcheck.checks.serving.launch import vllm_probe


def main(questions_file, answers_file):
    questions = json.loads(Path(questions_file).read_text())
    # The pretended platform reads this again at each call.
    gpus = dict(questions[0]["gpus"])
    vllm_probe.pretend_gpus(gpus)
    parser, verdicts = vllm_probe.make_parser(), []
    for question in questions:
        gpus.update(question["gpus"])
        verdicts.append(vllm_probe.verdict(parser, question["words"]))
    serve = parser._subparsers._group_actions[0].choices["serve"]
    flags = [action.option_strings for action in serve._actions]
    Path(answers_file).write_text(json.dumps({"verdicts": verdicts, "flags": flags}))


if __name__ == "__main__":
    main(*sys.argv[1:])
