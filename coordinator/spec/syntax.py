"""Parses YAML into a tree of nodes, and explains syntax errors."""

from __future__ import annotations

import io
import re
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from fleetcheck.coordinator.spec.problems import Place, Problems

MAX_VALUES = 200_000
MAX_DEPTH = 40
_LARGE_CHARACTERS = 100_000
TOO_DEEP = "nested too deeply, or its aliases expand without end"
TOO_MANY_VALUES = f"has more than {MAX_VALUES:,} keys and values, counting what aliases repeat"
NULL_TAG = "tag:yaml.org,2002:null"
# A word processor or a chat window turns spaces into these.
_NON_BREAKING = r"[\u00a0\u2007\u202f\u3000]"
_NON_BREAKING_INDENT = re.compile(f"[ -]*{_NON_BREAKING}")
_NON_BREAKING_AFTER_KEY = re.compile(rf"[ -]*\w+:{_NON_BREAKING}")


class _Decoder(Reader):
    """PyYAML's own decoding. The parser reports control characters later, when lines are known."""

    def check_printable(self, data: str) -> None:
        pass


def _text_of(content: bytes, file: str, problems: Problems) -> str:
    try:
        # PyYAML keeps the byte-order mark and adds a NUL.
        text: str = _Decoder(content).prefix(len(content) + 1)[:-1].removeprefix("\ufeff")
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        problems.at(Place(file, line), "this is not UTF-8 text; save the file as UTF-8")
        raise problems.error() from None
    # To YAML, CR CR LF is two line breaks. That would change a command that spans lines.
    return re.sub(r"\r+\n?", "\n", text)


class _NamedText(io.StringIO):
    """PyYAML puts a stream's name on every node, so that a message can name an included file."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(text)
        self.name = name


def _choose_loader(text: str, file: str, problems: Problems) -> Any:
    """libyaml for a large file, because it is ten times as fast. PyYAML explains errors better."""
    if len(text) < _LARGE_CHARACTERS:
        return yaml.SafeLoader
    fast = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    values = depth = 0
    try:
        # Events take no memory, and libyaml's composer would crash on deep nesting.
        for event in yaml.parse(text, Loader=fast):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if values > MAX_VALUES or depth > MAX_DEPTH:
                problems.stop(Place(file), TOO_DEEP if depth > MAX_DEPTH else TOO_MANY_VALUES)
    except yaml.YAMLError:
        return yaml.SafeLoader
    return fast


def place_of(node: yaml.Node) -> Place:
    return Place(node.start_mark.name, node.start_mark.line + 1)


def parse_yaml(content: bytes, file: str, problems: Problems) -> yaml.Node:
    """Raises UsageError unless the content is exactly one YAML document."""
    text = _text_of(content, file, problems)
    loader = _choose_loader(text, file, problems)
    lines = text.split("\n")
    odd_indents = [n for n, line in enumerate(lines, 1) if _NON_BREAKING_INDENT.match(line)]
    for number in odd_indents:
        problems.at(Place(file, number), "indented with non-breaking spaces; use plain ones")
    try:
        documents = list(yaml.compose_all(_NamedText(text, file), Loader=loader))
    except yaml.MarkedYAMLError as error:
        _explain_syntax(error, lines, file, problems)
    except ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        problems.at(Place(file, number), f"contains the control character {chr(error.character)!r}")
    except (RecursionError, ValueError, OverflowError) as error:
        problems.at(Place(file, 0), f"cannot be read as YAML: {error}")
    else:
        documents = [document for document in documents if document.tag != NULL_TAG]
        for extra in documents[1:]:
            problems.at(
                Place(file, extra.start_mark.line + 1), "a second document; a spec is just one"
            )
        if len(documents) < 2 and not odd_indents:
            if documents:
                root: yaml.Node = documents[0]
                return root
            problems.at(Place(file, 1), "the spec is empty; it needs `checks:` or `groups:`")
    raise problems.error()


def _explain_syntax(
    error: yaml.MarkedYAMLError, lines: list[str], file: str, problems: Problems
) -> None:
    at = min(error.problem_mark.line, len(lines) - 1) if error.problem_mark else 0
    if "'\\t'" in str(error.problem):
        for number, line in enumerate(lines, 1):
            if number == at + 1 or re.match(r" *\t", line):
                problems.at(Place(file, number), "has a tab; YAML takes spaces only")
        return
    for number, line in enumerate(lines[: at + 1], 1):
        if _NON_BREAKING_AFTER_KEY.match(line):
            problems.at(Place(file, number), "has a non-breaking space after `:`; use a plain one")
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if re.search(r"""[\[{,:]\s*[^"'\s]*\$\{""", lines[at]):
        message += '; inside { } or [ ], quote a variable: "${NAME}"'
    elif re.search(r"(:\s|[\[,])\s*[>*@%!]", lines[at]):
        message += "; quote a value that starts with > * @ % or !"
    elif lines[at].startswith("```"):
        message += "; remove the lines with ```, which belong to Markdown"
    problems.at(Place(file, at + 1), message)
