"""xerv-crayon, a tokenizer with vocabularies of its own and engines for the CPU, CUDA and ROCm."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from importlib import import_module
from typing import Any

import crayon

from fleetcheck.checks.lib.text import describe_error
from fleetcheck.checks.serving.tokenizer.engine import Engine, cannot_load

_GPU_METHODS = {"cuda": "tokenize_batch_gpu", "rocm": "tokenize_batch_rocm"}


def gpu_backends() -> list[str]:
    """The GPU backends that were compiled and that find a GPU."""
    return [name for name, usable in crayon.check_backends().items() if usable and name != "cpu"]


class Crayon(Engine):
    def __init__(self, profile: str, device: str) -> None:
        self.subject = f"crayon profile {profile}"
        self._vocabulary = crayon.CrayonVocab(device=device)
        try:
            self._vocabulary.load_profile(profile)
        except (OSError, ValueError, RuntimeError) as error:
            hint = "use `lite`, `standard` or the path of a .dat file"
            raise cannot_load(self.subject, describe_error(error), hint) from error
        self.vocabulary_size = len(self._vocabulary)
        if not self.vocabulary_size:
            hint = "put the profile's .json file beside its .dat file"
            raise cannot_load(self.subject, "has no vocabulary to decode with", hint)
        # Read this last: it can silently fall back to the CPU, even while it loads a profile.
        self.device = self._vocabulary.device
        self.unknown_id = self._vocabulary.unk_token_id
        self.implementation, self._encode_batch = self._fastest()

    def _fastest(self) -> tuple[str, Callable[[list[str]], Any]]:
        """`tokenize` loops in Python, and hides a failing GPU by redoing its work on the CPU."""
        if self.device in _GPU_METHODS:
            module = import_module(f"crayon.c_ext.crayon_{self.device}")
            return f"crayon {self.device}", getattr(module, _GPU_METHODS[self.device])
        if turbo := getattr(self._vocabulary, "_turbo_backend", None):
            return "crayon turbo", getattr(turbo, "tokenize_batch", self._vocabulary.tokenize)
        return "crayon cpu", self._vocabulary.tokenize

    def encode_batch(self, texts: list[str]) -> Sequence[Sized]:
        results = self._encode_batch(texts)
        # The CUDA engine adds its timings.
        encoded: Sequence[Sized] = results[0] if isinstance(results, tuple) else results
        return encoded

    def decode(self, ids: list[int]) -> str:
        return str(self._vocabulary.decode(ids))
