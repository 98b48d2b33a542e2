"""Analysis of variance for a fully crossed design with one observation in each cell."""

import itertools
import math
import statistics
from collections.abc import Mapping

Cell = tuple[int, ...]
"""The level of each factor."""

Effect = frozenset[int]
"""A main effect or an interaction, given as the positions of its factors in a `Cell`."""


def variance_components(table: Mapping[Cell, float]) -> dict[Effect, float]:
    """Return an unbiased estimate of each effect's variance, treating every factor as random.

    An estimate can be negative if the true variance is close to zero.
    """
    factors = range(len(next(iter(table))))
    level_counts = [len({cell[factor] for cell in table}) for factor in factors]
    # The first of these is the empty effect, which stands for the grand mean.
    effects = [
        frozenset(subset) for size in range(len(factors) + 1) for subset in itertools.combinations(factors, size)
    ]

    def cells_per_level(effect: Effect) -> int:
        return math.prod(level_counts[factor] for factor in factors if factor not in effect)

    def uncorrected_sum_of_squares(effect: Effect) -> float:
        values_by_level: dict[Cell, list[float]] = {}
        for cell, value in table.items():
            level = tuple(cell[factor] for factor in effect)
            values_by_level.setdefault(level, []).append(value)
        squared_means = (statistics.fmean(values) ** 2 for values in values_by_level.values())
        return cells_per_level(effect) * math.fsum(squared_means)

    uncorrected = {effect: uncorrected_sum_of_squares(effect) for effect in effects}

    # Inclusion and exclusion removes the lower-order effects from each sum of squares.
    mean_squares = {}
    for effect in effects[1:]:
        terms = ((-1) ** len(effect - lower) * uncorrected[lower] for lower in effects if lower <= effect)
        degrees_of_freedom = math.prod(level_counts[factor] - 1 for factor in effect)
        mean_squares[effect] = math.fsum(terms) / degrees_of_freedom

    # An effect's expected mean square includes the variance of every higher-order effect, so these are removed too.
    components = {}
    for effect in mean_squares:
        terms = ((-1) ** len(higher - effect) * mean_squares[higher] for higher in mean_squares if higher >= effect)
        components[effect] = math.fsum(terms) / cells_per_level(effect)
    return components
