"""The collocation points, coloured by boundary part, with their normals."""

from typing import Any

import numpy as np

from gpmpi.arrays import uniform
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.collective import Comm, together
from gpmpi.pictures.canvas import canvas

_MOST = 20_000  # Inside, and again on the boundary.
_ARROWS = 150


def _draw(region: Region, samples: Samples, path: str) -> None:
    shown = min(len(region.names), 3)
    pad = [(0, 0), (0, int(shown == 1))]
    points, size = np.pad(samples.coordinates[:, :shown], pad), (region.high - region.low).max()
    with canvas(path, 8, 6) as figure:
        axes: Any = figure.add_subplot(projection="3d" if shown == 3 else None)
        if shown < 3:
            axes.scatter(
                *points[samples.parts[:, 0] < 0].T, s=2, color="0.7", linewidths=0, label="inside"
            )
        stride = 1 + int((samples.parts >= 0).sum()) // _ARROWS
        for k, part in enumerate(np.unique(samples.parts[samples.parts >= 0])):
            point, side = np.nonzero(samples.parts == part)
            axes.scatter(
                *points[point].T,
                s=6,
                color=f"C{k % 10}",
                label=region.parts[part] if k < 20 else None,
            )
            arrows = 0.04 * size * np.pad(samples.normals[point, side, :shown], pad)[::stride]
            style = (
                {}
                if shown == 3
                else {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.002}
            )
            axes.quiver(*points[point[::stride]].T, *arrows.T, color=f"C{k % 10}", **style)
        axes.set(**{f"{axis}label": name for axis, name in zip("xyz", region.names, strict=False)})
        axes.margins(0.08)
        if shown > 1 and (region.unit == 1).all():
            axes.set_aspect("equal")
        figure.legend(loc="outside right upper", markerscale=2)


def draw_points(comm: Comm, region: Region, samples: Samples, path: str) -> None:
    """Collective."""
    edge = samples.parts[:, 0] >= 0
    counts = np.where(edge, comm.allreduce(int(edge.sum())), comm.allreduce(int((~edge).sum())))
    pieces = comm.gather(samples.subset(uniform(samples.identity, 0) * counts < _MOST))
    with together(comm):
        if pieces:
            _draw(region, Samples.joined(pieces), path)
