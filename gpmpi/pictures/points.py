"""The collocation points, coloured by boundary part, with their normals."""

from typing import Any

import numpy as np

from gpmpi.arrays import uniform
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.collective import Comm, together
from gpmpi.pictures.canvas import canvas

# About so many points are drawn inside, and as many on the boundary, which bounds rank 0's memory.
_MOST_POINTS = 20_000
# Beyond these, arrows and names would hide one another.
_MOST_ARROWS = 150
_MOST_NAMED_PARTS = 20
_ARROW_LENGTH = 0.04  # Of the domain's longest side.
_FLAT_ARROWS = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.002}


def _draw(region: Region, samples: Samples, path: str) -> None:
    shown = min(len(region.names), 3)
    padding = [(0, 0), (0, 1 if shown == 1 else 0)]  # A line is drawn at y = 0.
    points = np.pad(samples.coordinates[:, :shown], padding)
    arrow_length = _ARROW_LENGTH * (region.high - region.low).max()
    arrow_style = {} if shown == 3 else _FLAT_ARROWS
    labels = samples.parts[samples.parts >= 0]
    stride = 1 + len(labels) // _MOST_ARROWS
    with canvas(path, 8, 6) as figure:
        axes: Any = figure.add_subplot(projection="3d" if shown == 3 else None)
        if shown < 3:
            inside = points[samples.parts[:, 0] < 0]
            axes.scatter(*inside.T, s=2, color="0.7", linewidths=0, label="inside")
        for k, part in enumerate(np.unique(labels)):
            point, side = np.nonzero(samples.parts == part)
            colour = f"C{k % 10}"
            name = region.parts[part] if k < _MOST_NAMED_PARTS else None
            axes.scatter(*points[point].T, s=6, color=colour, label=name)
            normals = np.pad(samples.normals[point, side, :shown], padding)
            arrows = arrow_length * normals[::stride]
            axes.quiver(*points[point[::stride]].T, *arrows.T, color=colour, **arrow_style)
        axes.set(**{f"{axis}label": name for axis, name in zip("xyz", region.names, strict=False)})
        axes.margins(0.08)
        if shown > 1 and (region.unit == 1).all():
            axes.set_aspect("equal")
        figure.legend(loc="outside right upper", markerscale=2)


def draw_points(comm: Comm, region: Region, samples: Samples, path: str) -> None:
    """Draw all ranks' ``samples``, or a random part if there are many. Collective.

    Only the first three coordinates are shown, and with three only the boundary.
    """
    on_boundary = samples.parts[:, 0] >= 0
    boundary_count = comm.allreduce(int(on_boundary.sum()))
    inside_count = comm.allreduce(int((~on_boundary).sum()))
    of_its_kind = np.where(on_boundary, boundary_count, inside_count)
    drawn = uniform(samples.identity, 0) * of_its_kind < _MOST_POINTS
    pieces = comm.gather(samples.subset(drawn))
    with together(comm):
        if pieces:
            _draw(region, Samples.joined(pieces), path)
