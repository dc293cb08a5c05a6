"""Names of the form `model-00002-of-00049.safetensors`."""

from __future__ import annotations

import re
from typing import NamedTuple

_NUMBERED = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})(\.[^/]+)", re.DOTALL)


class ShardName(NamedTuple):
    stem: str
    number: str
    total: str
    suffix: str

    def sibling(self, number: int) -> str:
        return f"{self.stem}-{number:0{len(self.number)}d}-of-{self.total}{self.suffix}"


def parse_shard_name(name: str) -> ShardName | None:
    match = _NUMBERED.fullmatch(name)
    return ShardName(*match.groups()) if match else None


def first_part(name: str) -> str:
    """The name of part 1 of this file's series, or its own name when it is in none."""
    shard = parse_shard_name(name)
    return shard.sibling(1) if shard else name
