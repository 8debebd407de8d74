"""Each table of observations beside the fit."""

from typing import Any, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.model.observations import Observed
from gpmpi.results.quantities import on_every_rank
from gpmpi.results.solution import Solution

_MOST_TABLES = 6  # Each takes a row of the picture.
_MOST_SENSORS = 10  # With more places, their curves in time could not be told apart.
_MOST_SHOWN = 3000  # Readings.
_TIMES = 200  # For a sensor's curve.


class Compared(NamedTuple):
    """Some ``rows`` of a table, their ``fitted`` values, and each one's deviation of ``noise``.

    A few fixed sensors also have ``curves``: the fit at even times, with a row for each.
    """

    observed: Observed
    rows: slice
    fitted: Floats
    noise: Floats
    curves: Floats | None


def _sensors(observed: Observed) -> tuple[Floats, Any, Floats]:
    """Return the distinct places, each reading's among them, and even times over the readings."""
    places, place_of = np.unique(observed.coordinates[:, :-1], axis=0, return_inverse=True)
    times = observed.coordinates[:, -1]
    return places, place_of, np.linspace(times.min(), times.max(), _TIMES)


def noise_of(solution: Solution, number: int) -> Floats:
    """Return each reading's deviation in one table, as it was stated or learnt."""
    observed = solution.model.observations[number]
    if not observed.is_learnt:
        return observed.noise
    return np.full(len(observed.values), solution.summary["noise"][number])


def compared(solution: Solution) -> list[Compared]:
    """Return the first few tables, with what the solution gives for them. Collective."""
    tables = []
    for number, observed in enumerate(solution.model.observations[:_MOST_TABLES]):
        rows = slice(None, None, len(observed.values) // _MOST_SHOWN + 1)
        fitted = on_every_rank(solution, observed.of, observed.coordinates[rows])
        curves = None
        if solution.times:
            places, _, times = _sensors(observed)
            if len(places) <= _MOST_SENSORS:
                grid = np.column_stack([places.repeat(_TIMES, axis=0), np.tile(times, len(places))])
                curves = on_every_rank(solution, observed.of, grid).reshape(len(places), _TIMES)
        tables.append(Compared(observed, rows, fitted, noise_of(solution, number)[rows], curves))
    return tables


def draw_against_the_fit(axes: Any, table: Compared) -> None:
    """Draw each sensor's readings and fit in time, or else the readings over the fit."""
    observed = table.observed
    values = observed.values[table.rows]
    if table.curves is None:
        axes.plot(table.fitted, values, ".")
        axes.axline((values.mean(),) * 2, slope=1, color="black", linewidth=0.8)
        axes.set(xlabel="fitted", ylabel="observed")
        return
    places, place_of, times = _sensors(observed)
    for k, (place, curve) in enumerate(zip(places, table.curves, strict=True)):
        is_own = place_of[table.rows] == k
        axes.plot(observed.coordinates[table.rows][is_own, -1], values[is_own], f"C{k}.", alpha=0.5)
        axes.plot(times, curve, f"C{k}", label=f"at {', '.join(f'{x:g}' for x in place)}")
    axes.set(xlabel="t")
    axes.legend(fontsize="small")


def draw_misses(axes: Any, table: Compared, is_stepped: bool) -> None:
    """Draw what the fit misses, in deviations of the noise. A pattern shows a wrong model."""
    observed = table.observed
    along = observed.coordinates[table.rows, -1] if is_stepped else table.fitted
    axes.axhspan(-2, 2, color="0.9")
    axes.plot(along, (observed.values[table.rows] - table.fitted) / table.noise, ".")
    axes.set(xlabel="t" if is_stepped else "fitted", ylabel="(observed - fitted)/noise")
