"""The mean of values over each zone, as weights on the points. All is collective."""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.geometry.quadrature import Quadrature
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Interpolation
from gpmpi.model.model import Model
from gpmpi.parallel.collective import total
from gpmpi.spatial.cloud import Cloud
from gpmpi.timing import phase

# By dimension: the spacing of the nodes, over that of the points. A front needs finer ones.
FINENESS = {1: 0.5, 2: 1.0, 3: 1.5}


class Means:
    """Quadrature of what stencils with this ``kernel`` and ``reach`` make of the values."""

    def __init__(
        self, model: Model, cloud: Cloud, spacing: Floats, kernel: Kernel, reach: int
    ) -> None:
        self._comm = cloud.comm
        self._lives = model.lives
        zones = np.arange(len(model.materials))
        with phase("transfer"):
            fineness = FINENESS[min(model.dimension, 3)]
            nodes = Quadrature(model.tiling, cloud, fineness * spacing).volume
            at_nodes = Interpolation(cloud, nodes.coordinates, nodes.zones, kernel, reach)
            weights = at_nodes.transposed(nodes.weights[:, None] * (nodes.zones[:, None] == zones))
        self._volumes = total(cloud.comm, weights.sum(axis=0)).clip(np.finfo(float).tiny)
        self._weights = (weights / self._volumes).T.copy()

    def __call__(self, columns: Floats) -> Floats:
        """Return shape (zones, columns), given (points, columns)."""
        return total(self._comm, self._weights @ columns)

    def where_they_live(self, values: Floats) -> Floats:
        """Return each unknown's mean over all the zones that have it."""
        volumes = self._volumes[:, None] * self._lives
        return (self(values) * volumes).sum(axis=0) / volumes.sum(axis=0)
