"""Turns YAML or a program's mapping into plain data, and expands variables.

Every scalar becomes text, so `2.10` is not read as 2.1. Validation converts it later.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Set
from datetime import date
from enum import Enum
from numbers import Number
from typing import Any

import yaml

from fleetcheck.agent.secrets import secret_values
from fleetcheck.coordinator.spec.problems import Problems, Where
from fleetcheck.coordinator.spec.syntax import NULL_TAG, parse_yaml
from fleetcheck.coordinator.spec.variables import expand

# Aliases can make a small file stand for a huge or endless one.
_MAX_VALUES = 200_000
_MAX_DEPTH = 40
_MERGE_TAG = "tag:yaml.org,2002:merge"
_STANDARD_TAG = "tag:yaml.org,2002:"
# A word processor or a chat window turns quotes into these.
_CURLY_QUOTED = re.compile("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]")


def read_yaml(content: bytes, variables: Mapping[str, str], problems: Problems) -> Any:
    """Raises UsageError if the content is not YAML. Other problems are added to `problems`."""
    return _YamlConverter(variables, problems).convert(parse_yaml(content, problems), ())


def read_mapping(data: Mapping[str, Any], variables: Mapping[str, str], problems: Problems) -> Any:
    """Returns what `read_yaml` would return for the same spec in a file."""
    return _MappingConverter(variables, problems).convert(data, ())


class _Converter:
    def __init__(self, variables: Mapping[str, str], problems: Problems) -> None:
        self._variables = dict(variables)
        self._problems = problems
        self._value_count = 0

    def _limit_size(self, depth: int, line: int = 0) -> None:
        self._value_count += 1
        if self._value_count > _MAX_VALUES or depth > _MAX_DEPTH:
            self._problems.at_line(line, "nested too deeply, or its aliases expand without end")
            raise self._problems.error()

    def _expand(self, text: str, where: Where) -> str:
        if "${" in text:
            used = {name: value for name, value in self._variables.items() if f"${{{name}" in text}
            self._problems.secrets |= secret_values(used)
        try:
            text = expand(text, self._variables)
            text.encode()
        except UnicodeEncodeError:
            self._problems.give_up_on(where, f"{text!a} is not valid Unicode")
        except (ValueError, RecursionError) as error:
            self._problems.give_up_on(where, str(error))
        if "\0" in text:
            self._problems.give_up_on(where, "a value cannot contain a NUL character")
        if where[-2:-1] == ("env",):
            self._problems.secrets |= secret_values({str(where[-1]): text})
        return text


class _MappingConverter(_Converter):
    def convert(self, value: object, where: Where) -> Any:
        self._limit_size(len(where))
        if isinstance(value, Mapping):
            items = [(self._text(key, where), item) for key, item in value.items()]
            return {name: self.convert(item, (*where, name)) for name, item in items}
        if isinstance(value, Set):
            value = sorted(value, key=str)
        if isinstance(value, (list, tuple)):
            return [self.convert(item, (*where, index)) for index, item in enumerate(value)]
        return None if value is None else self._expand(self._text(value, where), where)

    def _text(self, value: object, where: Where) -> str:
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, (str, Number, date)):
            return str(value)
        message = f"cannot use a value of type {type(value).__name__}; write text or a number"
        self._problems.give_up_on(where, message)
        return type(value).__name__


class _YamlConverter(_Converter):
    def convert(self, node: yaml.Node, where: Where) -> Any:
        self._limit_size(len(where), node.start_mark.line + 1)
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
        if not getattr(node, "style", None) and _CURLY_QUOTED.fullmatch(node.value):
            message = f'{node.value} has curly quotes; use straight ones (")'
            self._problems.give_up_on(where, message)
        return None if node.tag == NULL_TAG else self._expand(node.value, where)

    def _entries(
        self, node: yaml.MappingNode, depth: int
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._limit_size(depth, node.start_mark.line + 1)
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag == _MERGE_TAG:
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
