"""Numbers that equal nodes share only within rounding, with a measure of that rounding."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# By case, the highest scores by name: for a prompt, the logprobs of its likeliest next tokens.
Scores = Mapping[str, Mapping[str, float]]

# Two nodes may be this many times further apart than two repeats on one node.
_NOISE_MULTIPLE = 2.5
_DIGITS = 4


def _gaps(one: Mapping[str, float], other: Mapping[str, float]) -> Iterator[float]:
    """A name that one side does not list has at most that side's lowest score there."""
    for name, score in one.items():
        yield abs(score - other[name]) if name in other else max(score - min(other.values()), 0)
    yield from (max(other[name] - min(one.values()), 0) for name in other if name not in one)


def distance(one: Scores, other: Scores) -> float | None:
    """The mean gap between scores in the cases that both have. None if they share no case."""
    gaps = [gap for case in one if case in other for gap in _gaps(one[case], other[case])]
    return statistics.fmean(gaps) if gaps else None


@dataclass(frozen=True)
class Fingerprint:
    scores: Scores
    # The distance that rounding alone puts between two repeats on this node.
    noise: float

    @classmethod
    def of_repeats(cls, repeats: Sequence[Scores], min_noise: float) -> Fingerprint:
        """The first repeat gives the scores, and the two that are furthest apart the noise."""
        spread = (distance(*pair) or 0.0 for pair in itertools.combinations(repeats, 2))
        return cls(repeats[0], max([min_noise, *spread]))

    def as_fact(self) -> dict[str, Any]:
        scores = {
            case: {name: round(score, _DIGITS) for name, score in listed.items()}
            for case, listed in self.scores.items()
        }
        return {"noise": round(self.noise, _DIGITS), "scores": scores}

    @classmethod
    def from_fact(cls, value: Any) -> Fingerprint | None:
        """None for any other value, since a saved report may have been edited."""
        if not isinstance(value, dict) or value.keys() != {"noise", "scores"}:
            return None
        noise, scores = value["noise"], value["scores"]
        if not _is_number(noise) or not isinstance(scores, dict):
            return None
        valid = all(
            isinstance(listed, dict) and listed and all(map(_is_number, listed.values()))
            for listed in scores.values()
        )
        return cls(scores, noise) if valid else None

    def gap_to(self, other: Fingerprint, usual_noise: float = 0.0) -> Gap | None:
        """None if they share no case. `usual_noise` helps when both were quiet by luck."""
        apart = distance(self.scores, other.scores)
        tolerance = _NOISE_MULTIPLE * max(self.noise, other.noise, usual_noise)
        return None if apart is None else Gap(apart, tolerance)


@dataclass(frozen=True)
class Gap:
    distance: float
    tolerance: float

    @property
    def is_noise(self) -> bool:
        return self.distance <= self.tolerance

    def __str__(self) -> str:
        return f"{self.distance:.2g} on average, where rounding explains {self.tolerance:.2g}"


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e30
