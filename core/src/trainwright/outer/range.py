"""A quantity that is known only within bounds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Range:
    """An estimate of a quantity that is not negative. Sums and products combine the low ends, and the high ends."""

    low: float
    expected: float
    high: float

    @classmethod
    def exactly(cls, value: float) -> "Range":
        """Return the range of a quantity that is known."""
        return cls(value, value, value)

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, other: "Range | float") -> "Range":
        factor = other if isinstance(other, Range) else Range.exactly(other)
        return Range(self.low * factor.low, self.expected * factor.expected, self.high * factor.high)
