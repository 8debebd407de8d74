"""Which lines and planes through a domain suit a result. Not collective."""

import itertools
from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError, suggest
from gpmpi.results.solution import Solution

_CURVES, _FRAMES, _LINES = (
    6,
    4,
    200,
)  # At most so many times: on one axes, side by side, and in a map.


@dataclass(frozen=True)
class View:
    """A grid of coordinates, seen along the ``free`` ones: as a map, or as ``curves`` along the first."""

    lines: dict[str, Floats]
    free: tuple[str, ...]
    curves: bool

    @property
    def points(self) -> Floats:
        return np.stack(np.meshgrid(*self.lines.values(), indexing="ij"), axis=-1).reshape(
            -1, len(self.lines)
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lines[self.free[0]]), -1

    @property
    def held(self) -> str:
        return ", ".join(
            f"{name} = {line[0]:.4g}" for name, line in self.lines.items() if name not in self.free
        )


def _some(times: Floats, count: int) -> Floats:
    return times[np.unique(np.linspace(len(times) - 1, 0, count).round().astype(int))]


def choose_views(solution: Solution, at: dict[str, float]) -> list[View]:
    """Show all that is not held ``at`` a value: by curves, a map, a few times, or slices through the middle."""
    region, names = solution.model.region, solution.coordinate_names
    for name in at.keys() - set(names):
        raise InputError(f"Cannot hold {name!r}: it is not a coordinate. {suggest(name, names)}")
    spans = {
        name: (low, high)
        for name, low, high in zip(region.names, region.low, region.high, strict=True)
    }
    for name in (
        name for name in at.keys() & spans if not spans[name][0] <= at[name] <= spans[name][1]
    ):
        raise InputError(
            f"{name} = {at[name]:g} is outside the domain. Hold it between {spans[name][0]:g} and {spans[name][1]:g}."
        )
    times = (
        np.array(solution.times)
        if solution.times
        else np.linspace(*spans.get("t", (0, 0)), _LINES + 1)
    )
    fixed = {
        name: np.array([at.get(name, np.mean(spans[name]) if name in spans else times[-1])])
        for name in names
    }
    space, moving = (
        [name for name in spans if name not in (*at, "t")],
        "t" in names and "t" not in at and len(times) > 1,
    )

    def view(
        free: tuple[str, ...], count: int, curves: bool = False, t: Floats | None = None
    ) -> View:
        lines = fixed | {
            name: np.linspace(*spans[name], count) if name in spans else times for name in free
        }
        lines |= {} if t is None else {"t": t}
        return View(lines, tuple(name for name in names if name in free), curves)

    if not space and not moving:
        raise InputError(
            "Every coordinate is held, so there is nothing to draw. Use gpmpi eval for one value."
        )
    if not space or (len(space) == 1 and not moving):
        return [view(tuple(space or "t"), 3000, curves=True)]
    if len(space) == 1:
        curves = View(
            view((space[0], "t"), 2000, t=_some(times, _CURVES)).lines, (space[0], "t"), True
        )
        return (
            [curves, view((space[0], "t"), 400, t=_some(times, _LINES))]
            if len(times) > 2
            else [curves]
        )
    if len(space) == 2:
        frames = _some(times, _FRAMES)[:, None] if moving else np.empty(0)
        return [view(tuple(space), 200, t=time) for time in frames] or [view(tuple(space), 320)]
    return [
        view(pair, 160, t=times[-1:] if moving else None)
        for pair in itertools.combinations(space[:3], 2)
    ]
