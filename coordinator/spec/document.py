"""Reads YAML into plain data, remembering lines. Scalars stay text: `2.10` is not 2.1."""

from __future__ import annotations

import codecs
import re
from collections.abc import Mapping
from typing import Any

import yaml

from fleetcheck.agent.secrets import secret_values
from fleetcheck.coordinator.spec.problems import Problems, Where
from fleetcheck.coordinator.spec.variables import expand

# Aliases can make a small file stand for a huge or endless one.
MAX_VALUES = 200_000
MAX_DEPTH = 40
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_STANDARD_TAG = "tag:yaml.org,2002:"
# What a word processor or a chat window makes of spaces and quotes.
_ODD_INDENT = re.compile(r"^[ -]*[\u00a0\u2007\u202f\u3000]")
_CURLY_QUOTED = re.compile("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]")


def _decode(content: bytes, problems: Problems) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r+\n?", "\n", content.decode("utf-16" if utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problems.at_line(line, "this is not UTF-8 text; save the file as UTF-8")
        raise problems.error() from None


def _compose(text: str, problems: Problems) -> yaml.Node | None:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if _ODD_INDENT.match(line):
            problems.at_line(number, "indented with non-breaking spaces; use plain ones")
    try:
        documents = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        _explain_syntax(error, lines, problems)
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        problems.at_line(number, f"holds the control character {chr(error.character)!r}")
    except (RecursionError, ValueError, OverflowError) as error:
        problems.at_line(0, f"cannot be read as YAML: {error}")
    else:
        documents = [document for document in documents if document.tag != _NULL]
        for extra in documents[1:]:
            problems.at_line(extra.start_mark.line + 1, "a second document; a spec is just one")
        if not problems:
            return documents[0] if documents else None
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


class _Converter:
    def __init__(self, variables: Mapping[str, str], problems: Problems) -> None:
        self._variables = variables
        self._problems = problems
        self._count = 0

    def convert(self, node: yaml.Node, where: Where) -> Any:
        self._spend(node, len(where))
        self._problems.lines.setdefault(where, node.start_mark.line + 1)
        if not node.tag.startswith(_STANDARD_TAG):
            self._problems.give_up_on(where, f"`{node.tag}` reads as a YAML tag; put it in quotes")
            return None
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*where, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for name, (key, value) in self._entries(node, len(where)).items():
                self._problems.lines[(*where, name)] = key.start_mark.line + 1
                mapping[name] = self.convert(value, (*where, name))
            return mapping
        return None if node.tag == _NULL else self._text(node, where)

    def _spend(self, node: yaml.Node, depth: int) -> None:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            message = "nested too deeply, or its aliases expand without end"
            self._problems.at_line(node.start_mark.line + 1, message)
            raise self._problems.error()

    def _entries(
        self, node: yaml.MappingNode, depth: int
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._spend(node, depth)
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(source, yaml.MappingNode):
                        merged = self._entries(source, depth + 1) | merged
                    else:
                        self._problems.at_line(line, "`<<` merges mappings only")
            elif not isinstance(key, yaml.ScalarNode):
                self._problems.at_line(line, "a key must be a word; quote text that has { or [")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                self._problems.at_line(line, f"`{key.value}` is already set on line {first}")
            else:
                own[key.value] = (key, value)
        return merged | own

    def _text(self, node: yaml.Node, where: Where) -> str:
        text: str = node.value
        if not getattr(node, "style", None) and _CURLY_QUOTED.fullmatch(text):
            self._problems.give_up_on(where, f'{text} has curly quotes; use straight ones (")')
        try:
            text = expand(text, self._variables)
            text.encode()
        except UnicodeEncodeError:
            self._problems.give_up_on(where, f"{text!a} is not valid Unicode")
        except (ValueError, RecursionError) as error:
            self._problems.give_up_on(where, str(error))
        if "\0" in text:
            self._problems.give_up_on(where, "a value cannot hold a NUL character")
        if where[-2:-1] == ("env",):
            self._problems.secrets |= secret_values({str(where[-1]): text})
        return text


def read_document(content: bytes, variables: Mapping[str, str], problems: Problems) -> Any:
    """Raises UsageError if it is not YAML; lesser problems are left in `problems`."""
    text = _decode(content, problems)
    used = {name: value for name, value in variables.items() if f"${{{name}" in text}
    problems.secrets |= secret_values(used)
    root = _compose(text, problems)
    if root is None:
        problems.at_line(1, "the spec is empty; it needs `checks:` or `groups:`")
        raise problems.error()
    return _Converter(variables, problems).convert(root, ())
