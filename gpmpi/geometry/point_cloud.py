"""A domain that is given by its points: coordinates, and on the boundary a part and an outward normal."""

import io

import numpy as np
from scipy.spatial import KDTree

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.samples import Samples

_AXES = ("x", "y", "z")

type Columns = tuple[
    Floats, np.ndarray, Floats
]  # Coordinates, part names ("" inside), normals or NaN.


def _from_csv(name: str, content: bytes) -> Columns:
    from gpmpi.inputs.tables import Sheet

    sheet = Sheet(name, content, ["x", "part"])
    axes = [axis for axis in _AXES if sheet.has(axis)]
    coordinates, parts = sheet.numbers(axes), sheet.words("part")
    normals = np.full(coordinates.shape, np.nan)
    if any(sheet.has(f"n{axis}") for axis in axes):
        normals[parts != ""] = sheet.numbers([f"n{axis}" for axis in axes], parts != "")
    return coordinates, parts, normals


def _from_hdf5(name: str, content: bytes) -> Columns:
    import h5py

    try:
        with h5py.File(io.BytesIO(content)) as file:
            coordinates, parts = (
                np.array(file["points"], float),
                np.array(file["part"].asstr()[()], str),
            )
            normals = (
                np.array(file["normals"], float)
                if "normals" in file
                else np.full(coordinates.shape, np.nan)
            )
        if not (
            coordinates.shape == normals.shape == (len(parts), coordinates.shape[1])
            and coordinates.shape[1] <= 3
        ):
            raise ValueError
    except (OSError, KeyError, TypeError, ValueError, IndexError):
        raise InputError(
            f"{name} must be an HDF5 file with the datasets points (N by d), part (N strings) and, "
            "optionally, normals (N by d)."
        ) from None
    if not np.isfinite(coordinates).all():
        raise InputError(f"{name} has a coordinate that is not finite. Remove that point.")
    return coordinates, np.strings.strip(parts), normals


class PointCloud:
    """Rows at one place become one point, with a side for each part that they name."""

    precision = 1e-6
    flaw = None

    def __init__(self, name: str, content: bytes, hdf5: bool) -> None:
        rows, names, normals = (_from_hdf5 if hdf5 else _from_csv)(name, content)
        points, point = np.unique(rows + 0.0, axis=0, return_inverse=True)
        self.low, self.high, edge = (
            points.min(axis=0),
            points.max(axis=0),
            np.flatnonzero(names != ""),
        )
        if len(edge) == 0 or len(points) < 4 * rows.shape[1] or (self.low == self.high).any():
            raise InputError(
                f"{name} needs boundary points, named in part, around points that fill all its coordinates."
            )
        parts, labels = np.unique(names[edge], return_inverse=True)
        self.parts, lengths = parts.tolist(), np.linalg.norm(normals[edge], axis=1, keepdims=True)
        self.has_normals = bool((lengths > 0).all())
        if not self.has_normals and not np.isnan(normals).all():
            raise InputError(
                f"{name} has a boundary point whose normal is zero or missing. Give each one."
            )
        self._walls = rows[edge], np.nan_to_num(normals[edge] / lengths)
        sides = np.unique(np.column_stack([point.ravel()[edge], labels, self._walls[1]]), axis=0)
        owner = sides[:, 0].astype(np.int64)
        self.samples = Samples.inside(points, np.arange(len(points)))
        side = np.minimum(
            np.arange(len(owner)) - np.searchsorted(owner, owner), self.samples.parts.shape[1] - 1
        )
        self.samples.parts[owner, side], self.samples.normals[owner, side] = (
            sides[:, 1],
            sides[:, 2:],
        )
        self._tree, self._edge_tree = KDTree(points), KDTree(self._walls[0])
        self._facets = self._patches() if self.has_normals and rows.shape[1] > 1 else None
        if (
            self.has_normals
            and self._depth(self._walls[0], points[self._tree.query(self._walls[0], 8)[1]]).mean()
            > 0
        ):
            raise InputError(f"The normals in {name} point into the domain. Reverse them.")

    def _depth(self, origins: Floats, others: Floats) -> Floats:
        return np.sign(
            ((others - origins[:, None]) * self._walls[1][:, None]).sum(axis=2).mean(axis=1)
        )

    def pitch(self, points: Floats) -> Floats:
        """Return the spacing of the cloud around these points, up to a constant."""
        return self._tree.query(points, [min(5 * points.shape[1], self._tree.n)])[0][:, 0]

    def _patches(self) -> Facets:
        """Return a small piece of tangent plane at each boundary point, overlapping its neighbours'."""
        centres, normals = self._walls
        tangents = (
            np.linalg.svd(normals[:, None])[2][:, 1:] * 0.4 * self.pitch(centres)[:, None, None]
        )
        spokes = (
            [[1.0], [-1.0]] if centres.shape[1] == 2 else [[2.0, 0.0], [-1.0, 1.7], [-1.0, -1.7]]
        )
        return Facets(centres[:, None] + np.array(spokes) @ tangents, normals)

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        """A point is inside if it is among the cloud's, and not beyond the nearest wall."""
        distance, closest = self._tree.query(points)
        gap, wall = self._edge_tree.query(points)
        height = ((points - self._walls[0][wall]) * self._walls[1][wall]).sum(axis=1)
        boxed = ((points >= self.low - margin) & (points <= self.high + margin)).all(axis=1)
        beyond = (height > 0.3 * gap + margin.max()) & (gap <= distance * (1 + 1e-9))
        return boxed & (distance < self.pitch(self._tree.data[closest])) & ~beyond

    def near(self, points: Floats, radius: Floats, hole: bool) -> Flags:
        return (
            np.zeros(len(points), bool)
            if self._facets is None
            else self._facets.near(points, radius)
        )

    def blocks(self, a: Floats, b: Floats, hole: bool) -> Flags:
        return np.zeros(len(a), bool) if self._facets is None else self._facets.blocks(a, b)
