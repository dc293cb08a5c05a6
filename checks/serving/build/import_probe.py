"""A script for the new environment: imports MODULE, and describes it in ANSWER_FILE."""

import importlib
import json
import os
import sys


def main(name: str, answer_file: str) -> None:
    module = importlib.import_module(name)
    ask = getattr(module, "check_backends", None)
    usable = ask() if callable(ask) else None
    answer = {
        "location": getattr(module, "__file__", None) or next(iter(module.__path__)),
        "usable": {str(k): bool(v) for k, v in usable.items()} if isinstance(usable, dict) else {},
    }
    with open(answer_file, "w") as file:
        json.dump(answer, file)
    # Some GPU runtimes hang as the interpreter shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
