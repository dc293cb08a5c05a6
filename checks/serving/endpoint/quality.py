"""Judges answers without knowing the model, and makes the fingerprint of their logprobs."""

from __future__ import annotations

import itertools
import math
import re
import statistics
import zlib
from collections.abc import Sequence

from fleetcheck.checks.lib.fingerprint import Fingerprint, Scores
from fleetcheck.checks.serving.endpoint.answers import Answer

_MAX_CHARACTERS_READ = 400
# A server that ignores `max_tokens` must not make the fingerprint too large to record.
_MAX_POSITIONS = 16
_LOOP = re.compile(r"(.{1,30}?)\1{3,}", re.DOTALL)
# A model that is guessing: its best token has a chance of 1 in 100, at every position.
_GUESSING_LOGPROB = math.log(0.01)
# Repeats on an idle server can be equal to the last bit, while another machine's are not.
_MIN_NOISE = 0.01
# The steps between logits of bfloat16, from those of 32 and more down to those of 4.
_LOGIT_STEPS = (1 / 4, 1 / 8, 1 / 16, 1 / 32)
_MIN_GAPS_FOR_STEP = 12


def why_degenerate(answer: Answer) -> str:
    """Empty if it could be a working model's."""
    text = (answer.reasoning + answer.text)[:_MAX_CHARACTERS_READ]
    logprobs = [token.logprob for token in answer.tokens if token.logprob is not None]
    # Some chat models begin with tokens that the server hides.
    all_alike = len(answer.tokens) > 3 and len({token.text for token in answer.tokens}) == 1
    hidden = answer.is_chat and answer.cut_short and not all_alike
    if not text.strip() and not hidden:
        return "is empty"
    if 2 * sum(c == "\ufffd" or not (c.isprintable() or c.isspace()) for c in text) > len(text):
        return "is not text"
    if any(len(loop[0]) > 0.6 * len(text) for loop in _LOOP.finditer(text)):
        return "repeats itself"
    if logprobs and statistics.fmean(logprobs) < _GUESSING_LOGPROB:
        return "is a random guess"
    return ""


def _scores(answers: Sequence[Answer]) -> Scores:
    """Each position is named after all text before it, because answers can diverge."""
    scores = {}
    for answer in answers:
        before = answer.prompt
        has_lists = any(token.likeliest for token in answer.tokens)
        for token in answer.tokens[:_MAX_POSITIONS]:
            # llama-server lists none for a token from a draft model, and makes up its logprob.
            if token.likeliest or (not has_lists and token.logprob is not None):
                case = f"{zlib.crc32(before.encode(errors='replace')):08x}"
                scores[case] = token.likeliest or {token.text: token.logprob or 0.0}
            before += f"\0{token.text}"
    return scores


def _logit_step(scores: Scores) -> float:
    """The gap between two logprobs is that between their logits, so it shows their precision."""
    gaps = [
        abs(one - other)
        for listed in scores.values()
        for one, other in itertools.pairwise(listed.values())
        if one != other
    ]
    for step in _LOGIT_STEPS if len(gaps) >= _MIN_GAPS_FOR_STEP else ():
        if sum(abs(math.remainder(gap, step)) < step / 100 for gap in gaps) > 0.75 * len(gaps):
            return step
    return 0.0


def fingerprint(repeats: Sequence[Sequence[Answer]]) -> Fingerprint | None:
    """Each repeat has one answer to each fixed prompt. None without logprobs."""
    scores = [_scores(answers) for answers in repeats]
    if not scores[0]:
        return None
    return Fingerprint.of_repeats(scores, max(_MIN_NOISE, _logit_step(scores[0]) / 2))
