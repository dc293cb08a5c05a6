"""Spec entries for the kinds in faulty_kinds.py."""

import shutil
from pathlib import Path


def own_kind(folder, class_name, /, **options):
    """Put the module beside the spec, as a user would, and give the entry that names it."""
    shutil.copy(Path(__file__).with_name("faulty_kinds.py"), folder)
    return {"check": f"faulty_kinds:{class_name}", **{k: _plain(v) for k, v in options.items()}}


def _plain(value):
    return str(value) if isinstance(value, Path) else value
