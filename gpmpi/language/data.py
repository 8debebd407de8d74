"""What the language needs to know of data that is given by values and not by a formula."""

from typing import Protocol

from gpmpi.arrays import Floats


class Rows(Protocol):
    """The values that a source was given at, over its axes."""

    @property
    def count(self) -> int:
        """How many there are."""

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        """Return their places, values and volumes, the last up to a factor."""


class Source(Protocol):
    """Data that is given by values and not by a formula."""

    axes: list[int]  # The coordinates that it may depend on.
    order: int  # Of its highest derivatives.
    times: Floats | None  # Those of its rows, if it is a table in a time that is stepped.
    rows: Rows | None  # If it is a table or an array over space alone.

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        """Return, at each point, the derivative of these orders in the coordinates."""
