"""Write docs/checks.md, and the tables of keys in docs/spec.md, from the code's declarations."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fleetcheck.checks.base import Check, Level
from fleetcheck.checks.registry import builtin_kind, kind_names
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.spec import catalog, keys

DOCS = Path(__file__).resolve().parents[1] / "docs"
# `<!-- keys: GroupKeys -->` in the page; `SpecKeys - GroupKeys` leaves out the inherited ones.
_KEYS_BLOCK = re.compile(r"(<!-- keys: (\w+)(?: - (\w+))? -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |\n" for row in lines)


def _options(head: str, options: Iterable[catalog.Option]) -> str:
    rows = ((f"`{option.name}`", option.type, option.default, option.doc) for option in options)
    return _table((head, "Type", "Default", "Meaning"), rows)


def _kind(kind: type[Check]) -> Iterator[str]:
    yield f"## {kind.kind}\n"
    yield f"{inspect.getdoc(kind)}\n"
    yield f"Level `{kind.level.value}`{'; runs alone on its node' if kind.benchmark else ''}.\n"
    yield _options("Option", catalog.options(kind))
    for heading, rows in catalog.declarations(kind).items():
        named = ((f"`{name}`", catalog.one_line(doc)) for name, doc in rows.items())
        yield _table((heading.removesuffix("s"), "Meaning"), named)


def checks_page() -> str:
    kinds = [k for level in Level for k in map(builtin_kind, kind_names()) if k.level is level]
    index = ((f"[`{k.kind}`](#{k.kind})", k.level.value, catalog.purpose(k)) for k in kinds)
    parts = [
        "# Check kinds\n",
        "Generated from the code by `make docs`; `fleetcheck checks KIND` prints the same. Every "
        "kind also takes the [common keys](spec.md#keys-of-every-check).\n",
        _table(("Kind", "Level", "Checks that"), index),
        *(part for kind in kinds for part in _kind(kind)),
    ]
    return "\n".join(parts)


def spec_page() -> str:
    def fill(block: re.Match[str]) -> str:
        inherited = {o.name for o in catalog.options(getattr(keys, block[3]))} if block[3] else ()
        own = (o for o in catalog.options(getattr(keys, block[2])) if o.name not in inherited)
        return block[1] + _options("Key", own) + block[4]

    return _KEYS_BLOCK.sub(fill, (DOCS / "spec.md").read_text(encoding="utf-8"))


def report_page() -> str:
    rows = ((f"`{code.value}`", " or ".join(code.severities), code.meaning) for code in Code)
    table = _table(("Code", "Severity", "Meaning"), rows)
    page = (DOCS / "report.md").read_text(encoding="utf-8")
    return re.sub(r"(?s)(?<=<!-- codes -->\n).*?(?=<!-- end -->)", lambda _: table, page)


def pages() -> dict[Path, str]:
    return {
        DOCS / "checks.md": checks_page(),
        DOCS / "spec.md": spec_page(),
        DOCS / "report.md": report_page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
