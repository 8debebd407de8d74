"""Which lines and planes through a domain suit a result. Not collective."""

import itertools
from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError, suggest
from gpmpi.results.solution import Solution

# At most so many times are shown: as curves on one axes, as maps side by side, and within a map.
_MOST_CURVES = 6
_MOST_FRAMES = 4
_MOST_LINES = 200

# Grid points along each free axis. The more axes or panels there are, the fewer each gets, which
# keeps the number of evaluations for a picture below about 200,000.
_ON_ONE_CURVE = 3000
_ON_EACH_CURVE = 2000
_ACROSS_HISTORY = 400
_ACROSS_ONE_MAP = 320
_ACROSS_EACH_FRAME = 200
_ACROSS_EACH_SLICE = 160

type _Spans = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class View:
    """A grid of coordinates, seen along the ``free`` ones: as a map, or as ``curves``.

    ``lines`` has each coordinate's values, of which one that is held has only one. Curves run along
    the first free coordinate.
    """

    lines: dict[str, Floats]
    free: tuple[str, ...]
    curves: bool

    @property
    def points(self) -> Floats:
        """The whole grid, shape (points, coordinates), with the last coordinate varying fastest."""
        grids = np.meshgrid(*self.lines.values(), indexing="ij")
        return np.stack(grids, axis=-1).reshape(-1, len(self.lines))

    @property
    def shape(self) -> tuple[int, int]:
        """For ``reshape``: the first free coordinate, by the second if there is one."""
        return len(self.lines[self.free[0]]), -1

    @property
    def held(self) -> str:
        """The coordinates that are not free, with their values, as text."""
        return ", ".join(
            f"{name} = {line[0]:.4g}" for name, line in self.lines.items() if name not in self.free
        )


def _some(times: Floats, count: int) -> Floats:
    """Return up to ``count`` of the times, evenly spread, and always the last."""
    chosen = np.linspace(len(times) - 1, 0, count).round().astype(int)
    return times[np.unique(chosen)]


def _check_held(at: dict[str, float], names: list[str], spans: _Spans) -> None:
    for name in at:
        if name not in names:
            hint = suggest(name, names)
            raise InputError(f"Cannot hold {name!r}: it is not a coordinate. {hint}")
    for name, (low, high) in spans.items():
        if name in at and not low <= at[name] <= high:
            raise InputError(
                f"{name} = {at[name]:g} is outside the domain. "
                f"Hold it between {low:g} and {high:g}."
            )


def choose_views(solution: Solution, at: dict[str, float]) -> list[View]:
    """Show all that is not held ``at`` a value: by curves, a map, a few times, or three slices.

    What a view cannot show is held in the middle of the domain, or at the last saved time. Raises
    InputError if ``at`` names no coordinate, lies outside the domain, or leaves nothing free.
    """
    region = solution.model.region
    names = solution.coordinate_names
    spans = {
        name: (low, high)
        for name, low, high in zip(region.names, region.low, region.high, strict=True)
    }
    _check_held(at, names, spans)
    if solution.times:
        times = np.array(solution.times)
    else:  # Time is an axis of the domain, if there is any.
        times = np.linspace(*spans.get("t", (0, 0)), _MOST_LINES + 1)
    usual = {name: np.mean(spans[name]) if name in spans else times[-1] for name in names}
    fixed = {name: np.array([value]) for name, value in (usual | at).items()}
    space = tuple(name for name in spans if name != "t" and name not in at)
    moving = "t" in names and "t" not in at and len(times) > 1

    def view(
        free: tuple[str, ...], count: int, curves: bool = False, t: Floats | None = None
    ) -> View:
        lines = dict(fixed)
        for name in free:
            lines[name] = np.linspace(*spans[name], count) if name in spans else times
        if t is not None:
            lines["t"] = t
        # Curves run along space, and a map's axes come in the order of the coordinates.
        order = free if curves else tuple(name for name in names if name in free)
        return View(lines, order, curves)

    if not space and not moving:
        raise InputError(
            "Every coordinate is held, so there is nothing to draw. Use gpmpi eval for one value."
        )
    if not space:
        return [view(("t",), _ON_ONE_CURVE, curves=True)]
    if len(space) == 1 and not moving:
        return [view(space, _ON_ONE_CURVE, curves=True)]
    if len(space) == 1:
        free = (*space, "t")
        views = [view(free, _ON_EACH_CURVE, curves=True, t=_some(times, _MOST_CURVES))]
        if len(times) > 2:
            views.append(view(free, _ACROSS_HISTORY, t=_some(times, _MOST_LINES)))
        return views
    if len(space) == 2 and not moving:
        return [view(space, _ACROSS_ONE_MAP)]
    if len(space) == 2:
        frames = _some(times, _MOST_FRAMES)
        return [view(space, _ACROSS_EACH_FRAME, t=np.array([time])) for time in frames]
    last = times[-1:] if moving else None
    return [view(pair, _ACROSS_EACH_SLICE, t=last) for pair in itertools.combinations(space[:3], 2)]
