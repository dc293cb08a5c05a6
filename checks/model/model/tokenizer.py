"""Loads a tokenizer, encodes a sample, and compares its ids with the embedding's size."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from fleetcheck.checks.lib.formats.config import Part, remote_classes
from fleetcheck.checks.lib.formats.faults import COPY_AGAIN
from fleetcheck.checks.lib.formats.model_faults import fault, needs_remote_code
from fleetcheck.checks.lib.text import counted, describe_error, shortened
from fleetcheck.checks.model.model.tokenizer_files import inspect_file, missing_merges
from fleetcheck.checks.observations import Finding, FindingError

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARY = re.compile(
    r"tokenizer\.json|tekken\.json|.*vocab.*\.(json|txt)|merges\.txt|.*\.(model|spm|tiktoken)"
)
_PAIR = ("vocab.json", "merges.txt")
_SAMPLE = "Hello world, THIS IS A TEST of 123 tokens."
_FETCH = "copy the tokenizer's files from the model's source"


def vocabulary_files(part: Part) -> list[str]:
    """The files that may hold a vocabulary, with the one that transformers prefers first."""
    names = [path.name for path in part.folder.iterdir() if _VOCABULARY.fullmatch(path.name)]
    return sorted(names, key=lambda name: (name != "tokenizer.json", "merges" in name, name))


def has_tokenizer(part: Part) -> bool:
    return part.has(_SETTINGS[0]) or bool(vocabulary_files(part))


def judge_tokenizer(part: Part, rows: int | None) -> Generator[Finding, None, int | None]:
    """Return the number of tokens, if it loads. `rows` is the embedding's length."""
    files = vocabulary_files(part)
    subject = part.prefix + (files[0] if files else "tokenizer.json")
    try:
        settings = [part.read(name, "model.bad_tokenizer") for name in _SETTINGS if part.has(name)]
        if "tokenizer.json" not in files:
            # These load even when they are empty, a pointer, or cut short.
            for name in {"merges.txt", "vocab.txt"}.intersection(files):
                inspect_file(part, name)
            if set(_PAIR) <= set(files):
                yield from missing_merges(part, json.dumps(settings, ensure_ascii=False))
        tokenizer = _load(part, files, subject, settings[0] if settings else {})
        vocabulary, ids = _encode_sample(tokenizer, files, subject)
    except FindingError as error:
        yield error.finding
        return None
    yield from _template_faults(part, tokenizer)
    if rows:
        yield from _size_faults(tokenizer, vocabulary, ids, json.dumps(settings), rows, subject)
    return len(vocabulary)


def _no_vocabulary(subject: str) -> FindingError:
    message = "does not exist, and no other file holds a vocabulary"
    hint = f"{_FETCH}; if the server takes them from elsewhere, say so with `tokenizer`"
    return FindingError(fault("bad_tokenizer", subject, message, hint))


def _load(part: Part, files: list[str], subject: str, settings: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            part.folder, local_files_only=True, trust_remote_code=part.trust_remote_code
        )
    except Exception as error:
        if not part.trust_remote_code and (
            "trust_remote_code" in str(error) or remote_classes(settings)
        ):
            raise FindingError(needs_remote_code(part.prefix + _SETTINGS[0])) from error
        if not files:
            raise _no_vocabulary(subject) from error
        # transformers' own message seldom says which file is at fault.
        paired = files[0] in _PAIR and "merges" in str(error)
        for name in _PAIR if paired else files:
            inspect_file(part, name)
        if isinstance(error, ImportError) or isinstance(error.__context__, ImportError):
            message = f"needs a library that this interpreter lacks: {describe_error(error)}"
            hint = "install that library, or set `python` to the serving interpreter"
            raise FindingError(fault("bad_tokenizer", subject, message, hint, "error")) from error
        if "Merges text file" in str(error):
            subject = part.prefix + "merges.txt"
        message = f"AutoTokenizer cannot load it: {describe_error(error)}"
        hint = f"{_FETCH}, or upgrade transformers and tokenizers"
        raise FindingError(fault("bad_tokenizer", subject, message, hint)) from error


def _encode_sample(
    tokenizer: Any, files: list[str], subject: str
) -> tuple[dict[str, int], list[int]]:
    """Without its vocabulary a tokenizer still loads, and encodes any text as nothing."""
    try:
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        # A model of proteins, or of one script, cannot encode the first sample.
        own = [token for token in vocabulary if token.isalnum() and token not in added]
        for text in (_SAMPLE, " ".join(sorted(own)[:20]) if files else ""):
            ids = _encode(tokenizer, text)
            if any(map(str.isalnum, tokenizer.decode(ids, skip_special_tokens=True))):
                return vocabulary, ids
        ids = _encode(tokenizer, "Hello")
    except Exception as error:
        message = f"loads, but cannot encode: {describe_error(error)}"
        failure = FindingError(fault("bad_tokenizer", subject, message, _FETCH))
        raise (failure if files else _no_vocabulary(subject)) from error
    if not files:
        raise _no_vocabulary(subject)
    message = (
        f"has {counted(len(vocabulary), 'token')} and encodes 'Hello' as {ids}, losing the text"
    )
    raise FindingError(fault("bad_tokenizer", subject, message, _FETCH))


def _encode(tokenizer: Any, text: str) -> list[int]:
    try:
        return list(tokenizer.encode(text))
    except (ValueError, TypeError, AssertionError):
        # Tokenizers of documents and tables want boxes or cells with the text.
        return list(tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)))


def _template_faults(part: Part, tokenizer: Any) -> Iterator[Finding]:
    file = "chat_template.jinja" if part.has("chat_template.jinja") else _SETTINGS[0]
    try:
        if file != _SETTINGS[0]:
            inspect_file(part, file)
        if getattr(tokenizer, "chat_template", None):
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except FindingError as error:
        yield error.finding
    except Exception as error:
        # A template may refuse this conversation; one that does not compile refuses them all.
        if type(error).__name__ == "TemplateSyntaxError":
            message = f"its chat template does not compile: {describe_error(error)}"
            yield fault("bad_tokenizer", part.prefix + file, message, COPY_AGAIN)


def _size_faults(
    tokenizer: Any,
    vocabulary: Mapping[str, int],
    encoded: list[int],
    settings: str,
    rows: int,
    subject: str,
) -> Iterator[Finding]:
    hint = "use the tokenizer that came with these weights, or resize the embedding and save again"
    beyond = {token: number for token, number in vocabulary.items() if number >= rows}
    if not beyond:
        # Padding adds a few per cent of rows; more suggests a truncated or wrong vocabulary.
        if rows > 10_000 and len(vocabulary) < 0.9 * rows:
            message = f"has {counted(len(vocabulary), 'token')} for an embedding of {rows:,} rows"
            yield fault("vocabulary", subject, message, hint, "warn")
        return
    added = getattr(tokenizer, "added_tokens_decoder", {})
    template = str(getattr(tokenizer, "chat_template", ""))
    roles = {getattr(tokenizer, f"{role}_token", None) for role in ("bos", "eos", "pad", "unk")}

    def is_used(token: str, number: int) -> bool:
        # Gemma 3 ships a special token for images with its text-only models too.
        special = number in added and added[number].special
        in_role = token in roles and json.dumps(token) in settings
        return not special or in_role or number in encoded or token in template

    used = {token: number for token, number in beyond.items() if is_used(token, number)}
    token, number = max((used or beyond).items(), key=lambda item: item[1])
    message = (
        f"gives {shortened(token, 40)!r} the id {number:,}, but the embedding has {rows:,} rows "
        f"({counted(len(beyond), 'token')} beyond it)"
    )
    if used:
        yield fault("vocabulary", subject, message, hint)
    else:
        message += "; only a prompt that contains such a special token would fail"
        yield fault("vocabulary", subject, message, hint, "warn")
