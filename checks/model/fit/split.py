"""What each GPU holds when one copy of a model is split over several."""

from __future__ import annotations

from dataclasses import dataclass

from fleetcheck.checks.lib.sizing.footprint import Footprint
from fleetcheck.checks.units import Unit, show


@dataclass(frozen=True)
class Split:
    """Tensor parallelism gives every GPU an equal part, so the smallest GPU decides.

    llama.cpp gives each GPU layers in proportion to its size, so its GPUs count as one.
    """

    model: Footprint
    # The GPUs' memory, largest first.
    sizes: list[int]
    sequences: int
    value_bytes: float

    @property
    def ranks(self) -> int:
        return 1 if self.model.offloads else len(self.sizes)

    @property
    def room(self) -> int:
        return sum(self.sizes) if self.model.offloads else self.sizes[-1]

    def cache(self, context: int, ranks: int = 1) -> int:
        return self.model.cache.nbytes(context, self.value_bytes, ranks) * self.sequences

    def load(self, context: int) -> int:
        """What one rank holds."""
        return self.model.weights // self.ranks + self.cache(context, self.ranks)

    def copied(self, context: int) -> int:
        """One rank's cache, if that is more than its equal part."""
        held = self.cache(context, self.ranks)
        return held if any(layer.heads % self.ranks for layer in self.model.cache.layers) else 0

    def longest_context(self, share: float) -> int:
        room = (self.room * share - self.load(0)) / self.sequences
        return self.model.cache.longest_context(room, self.value_bytes, self.ranks)

    def arithmetic(self, context: int) -> str:
        weights = f"weights {show(self.model.weights, Unit.BYTES)}"
        if not (self.model.cache.layers and context):
            return weights
        cache = self.cache(context)
        factors = self.model.cache.arithmetic(context, self.sequences, self.value_bytes)
        total = show(self.model.weights + cache, Unit.BYTES)
        return f"{weights} + KV cache {show(cache, Unit.BYTES)} [{factors}] = {total}"
