"""Parses YAML into a tree of nodes, and explains syntax errors."""

from __future__ import annotations

import re

import yaml
from yaml.reader import Reader, ReaderError

from fleetcheck.coordinator.spec.problems import Problems

NULL_TAG = "tag:yaml.org,2002:null"
# A word processor or a chat window turns spaces into these.
_NON_BREAKING_INDENT = re.compile(r"^[ -]*[\u00a0\u2007\u202f\u3000]")


class _Decoder(Reader):
    """PyYAML's own decoding. The parser reports control characters later, when lines are known."""

    def check_printable(self, data: str) -> None:
        pass


def _text_of(content: bytes, problems: Problems) -> str:
    try:
        # PyYAML keeps the byte-order mark and adds a NUL.
        text: str = _Decoder(content).prefix(len(content) + 1)[:-1].removeprefix("\ufeff")
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        problems.at_line(line, "this is not UTF-8 text; save the file as UTF-8")
        raise problems.error() from None
    # To YAML, CR CR LF is two line breaks. That would change a command that spans lines.
    return re.sub(r"\r+\n?", "\n", text)


def parse_yaml(content: bytes, problems: Problems) -> yaml.Node:
    """Raises UsageError unless the content is exactly one YAML document."""
    text = _text_of(content, problems)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if _NON_BREAKING_INDENT.match(line):
            problems.at_line(number, "indented with non-breaking spaces; use plain ones")
    try:
        documents = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        _explain_syntax(error, lines, problems)
    except ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        problems.at_line(number, f"contains the control character {chr(error.character)!r}")
    except (RecursionError, ValueError, OverflowError) as error:
        problems.at_line(0, f"cannot be read as YAML: {error}")
    else:
        documents = [document for document in documents if document.tag != NULL_TAG]
        for extra in documents[1:]:
            problems.at_line(extra.start_mark.line + 1, "a second document; a spec is just one")
        if not problems:
            if documents:
                root: yaml.Node = documents[0]
                return root
            problems.at_line(1, "the spec is empty; it needs `checks:` or `groups:`")
    raise problems.error()


def _explain_syntax(error: yaml.MarkedYAMLError, lines: list[str], problems: Problems) -> None:
    at = min(error.problem_mark.line, len(lines) - 1) if error.problem_mark else 0
    if "'\\t'" in str(error.problem):
        for number, line in enumerate(lines, 1):
            if number == at + 1 or re.match(r" *\t", line):
                problems.at_line(number, "has a tab; YAML takes spaces only")
        return
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if re.search(r"""[\[{,:]\s*[^"'\s]*\$\{""", lines[at]):
        message += '; inside { } or [ ], quote a variable: "${NAME}"'
    elif re.search(r":\s+[>*@%!]", lines[at]):
        message += "; quote a value that starts with > * @ % or !"
    problems.at_line(at + 1, message)
