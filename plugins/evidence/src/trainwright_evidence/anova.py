"""Variance components of a table in which every level of each factor meets every level of the others once."""

import itertools
import math
import statistics
from collections.abc import Mapping

Cell = tuple[int, ...]
Effect = frozenset[int]
"""The factors, by their place in a cell, whose interaction it is."""


def components(table: Mapping[Cell, float]) -> dict[Effect, float]:
    """The unbiased estimates for random factors. One whose true value is near zero can come out below it."""
    factors = range(len(next(iter(table))))
    levels = [len({cell[factor] for cell in table}) for factor in factors]
    effects = [frozenset(chosen) for size in range(len(levels) + 1) for chosen in itertools.combinations(factors, size)]

    def cells_per_level(effect: Effect) -> int:
        return math.prod(levels[factor] for factor in factors if factor not in effect)

    def raw_squares(effect: Effect) -> float:
        alike: dict[Cell, list[float]] = {}
        for cell, value in table.items():
            alike.setdefault(tuple(cell[factor] for factor in effect), []).append(value)
        return cells_per_level(effect) * math.fsum(statistics.fmean(values) ** 2 for values in alike.values())

    raw = {effect: raw_squares(effect) for effect in effects}
    squares = {
        effect: math.fsum((-1) ** len(effect - part) * raw[part] for part in effects if part <= effect)
        / math.prod(levels[factor] - 1 for factor in effect)
        for effect in effects[1:]
    }
    return {
        effect: math.fsum((-1) ** len(whole - effect) * squares[whole] for whole in squares if whole >= effect)
        / cells_per_level(effect)
        for effect in squares
    }
