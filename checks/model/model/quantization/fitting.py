"""Holds the tensors of one layer against the layouts that its config allows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fleetcheck.checks.lib.formats.tensors import Tensor
from fleetcheck.checks.model.model.loading import Shape
from fleetcheck.checks.model.model.quantization.layers import Layer
from fleetcheck.checks.model.model.quantization.layouts import Layout, Piece


@dataclass(frozen=True)
class Fit:
    # The unquantized weight's, if it can be told.
    shape: Shape | None
    # Each part that is at fault, and how.
    problems: list[tuple[str, str]]
    # The weight is there, in the layout's type.
    recognized: bool


def best_fit(layer: Layer, layouts: Sequence[Layout], usual_parts: Collection[str]) -> Fit:
    """`usual_parts` are those of the other layers. They say how to spell one that is absent."""
    # Fused experts are stored with their inputs last, or their outputs.
    turns = (False, True) if layer.weight and len(layer.weight.shape) == 3 else (False,)
    fits = (_fit(layer, layout, turned, usual_parts) for layout in layouts for turned in turns)
    first, *others = sorted(fits, key=lambda fit: (not fit.recognized, len(fit.problems)))
    rivals = [fit for fit in others if fit.recognized and len(fit.problems) == len(first.problems)]
    if first.problems and any(fit.shape != first.shape for fit in rivals):
        return Fit(None, first.problems, first.recognized)
    return first


def _turned(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1])


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _fit(layer: Layer, layout: Layout, turned: bool, usual_parts: Collection[str]) -> Fit:
    def problems_of(piece: Piece, shapes: Sequence[Shape]) -> Iterator[tuple[str, str]]:
        names = _names(layer, piece)
        part = next((name for name in names if name in layer.parts), None)
        if part is None:
            if piece.required:
                usual = next((name for name in names if name in usual_parts), names[0])
                yield usual, f"is absent, but the config makes this layer {layout.name}"
            return
        dtype, shape = layer.parts[part].dtype, layer.parts[part].shape
        if piece.types and dtype not in piece.types:
            yield part, f"is {dtype}, but the config's {layout.name} has {piece.types[0]} here"
        elif shapes and _squeezed(shape) not in map(_squeezed, shapes):
            yield part, f"is {list(shape)}, but its weight and the config give {list(shapes[0])}"

    if problems := list(problems_of(layout.weight, ())):
        return Fit(None, problems, recognized=False)
    weight: Tensor = next(layer.parts[n] for n in _names(layer, layout.weight) if n in layer.parts)
    turn = _turned if turned else tuple
    shape = layout.unpack(weight._replace(shape=turn(weight.shape)))
    for piece in layout.companions:
        shapes = piece.shapes(shape) if piece.shapes and shape else ()
        problems += problems_of(piece, [turn(s) if len(s) == 3 else s for s in shapes])
    for part, dtype in layout.conflicts:
        if part in layer.parts and layer.parts[part].dtype == dtype:
            problems.append((part, f"is stored, but the config's {layout.name} is symmetric"))
    return Fit(turn(shape) if shape else None, problems, recognized=True)


def _names(layer: Layer, piece: Piece) -> tuple[str, ...]:
    """Fused experts have `down_proj_weight_scale` or `down_proj_scale`."""
    if layer.separator == ".":
        return piece.names
    return (*piece.names, *(name.removeprefix("weight_") for name in piece.names))
