"""A domain that is given by its points, with a part and a normal for those on the boundary."""

import io

import numpy as np
from scipy.spatial import KDTree

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import Rim, Shape, Share, Walls
from gpmpi.inputs.problem import Points

_AXES = ("x", "y", "z")
_FEWEST_PER_AXIS = 4  # Fewer points than this for each coordinate cannot fill a domain.
# For each coordinate: the pitch reaches so many neighbours, since the nearest alone is erratic.
_PITCH_NEIGHBOURS = 5
_SIDE_NEIGHBOURS = 8  # The points around a boundary point that show which side the domain is on.
_PATCH_SIZE = 0.4  # In pitches, which span several spacings, so that neighbouring patches overlap.
# By dimension, the corners of a patch in its tangents: a segment, or a nearly equilateral triangle.
_PATCH_CORNERS = {2: [[1.0], [-1.0]], 3: [[2.0, 0.0], [-1.0, 1.7], [-1.0, -1.7]]}
_BULGE = 0.3  # The slope at which a curved wall may rise above a boundary point's tangent plane.
_TIE = 1e-9  # Relative. Distances that differ by less are equal up to rounding.

# Coordinates, part names ("" inside), and normals or NaN.
type Columns = tuple[Floats, np.ndarray, Floats]


def _from_csv(name: str, content: bytes) -> Columns:
    from gpmpi.inputs.tables import Sheet

    sheet = Sheet(name, content, ["x", "part"])
    axes = [axis for axis in _AXES if sheet.has(axis)]
    coordinates = sheet.numbers(axes)
    parts = sheet.words("part")
    normals = np.full(coordinates.shape, np.nan)
    normal_columns = [f"n{axis}" for axis in axes]
    if any(map(sheet.has, normal_columns)):
        on_boundary = parts != ""
        normals[on_boundary] = sheet.numbers(normal_columns, on_boundary)
    return coordinates, parts, normals


def _from_hdf5(name: str, content: bytes) -> Columns:
    import h5py

    try:
        with h5py.File(io.BytesIO(content)) as file:
            coordinates = np.array(file["points"], float)
            parts = np.array(file["part"].asstr()[()], str)
            if "normals" in file:
                normals = np.array(file["normals"], float)
            else:
                normals = np.full(coordinates.shape, np.nan)
        dimension = coordinates.shape[1]
        matching = coordinates.shape == normals.shape == (len(parts), dimension)
        if not matching or dimension > len(_AXES):
            raise ValueError
    except (OSError, KeyError, TypeError, ValueError, IndexError):
        raise InputError(
            f"{name} must be an HDF5 file with the datasets points (N by d), part (N strings) and, "
            "optionally, normals (N by d)."
        ) from None
    if not np.isfinite(coordinates).all():
        raise InputError(f"{name} has a coordinate that is not finite. Remove that point.")
    return coordinates, np.strings.strip(parts), normals


def _with_sides(points: Floats, owners: Ints, labels: Ints, normals: Floats) -> Samples:
    """Give ``points[owners[k]]`` a side with label k and normal k, unless it has that already."""
    sides = np.unique(np.column_stack([owners, labels, normals]), axis=0)
    owner = sides[:, 0].astype(np.int64)
    samples = Samples.inside(points, np.arange(len(points)))
    earlier_sides = np.arange(len(owner)) - np.searchsorted(owner, owner)
    side = np.minimum(earlier_sides, samples.parts.shape[1] - 1)
    samples.parts[owner, side] = sides[:, 1]
    samples.normals[owner, side] = sides[:, 2:]
    return samples


class _UnknownWalls(Walls):
    """Walls that cannot be placed, and so block nothing."""

    def near(self, points: Floats, radius: Floats) -> Flags:
        return np.zeros(len(points), bool)

    def blocks(self, a: Floats, b: Floats) -> Flags:
        return np.zeros(len(a), bool)


class PointCloud(Shape):
    """The points in a CSV or HDF5 file, which are used as they are.

    Rows at one place become one point, with a side for each part that they name. Raises InputError
    if the file is malformed, has no boundary, or has normals that are incomplete or point inward.
    """

    precision = 1e-6  # The file may have been written in single precision.

    def __init__(self, name: str, content: bytes, hdf5: bool) -> None:
        read = _from_hdf5 if hdf5 else _from_csv
        rows, names, normals = read(name, content)
        dimension = rows.shape[1]
        # Adding 0 turns -0 into 0.
        points, point_of_row = np.unique(rows + 0.0, axis=0, return_inverse=True)
        self.low = points.min(axis=0)
        self.high = points.max(axis=0)
        edge = np.flatnonzero(names != "")
        too_few = len(points) < _FEWEST_PER_AXIS * dimension
        if len(edge) == 0 or too_few or (self.low == self.high).any():
            raise InputError(
                f"{name} needs boundary points, named in part, "
                "around points that fill all its coordinates."
            )
        parts, labels = np.unique(names[edge], return_inverse=True)
        self.parts = parts.tolist()

        lengths = np.linalg.norm(normals[edge], axis=1, keepdims=True)
        self.has_normals = bool((lengths > 0).all())
        if not self.has_normals and not np.isnan(normals).all():
            raise InputError(
                f"{name} has a boundary point whose normal is zero or missing. Give each one."
            )
        self._wall_points = rows[edge]
        self._wall_normals = np.nan_to_num(normals[edge] / lengths)
        self._samples = _with_sides(points, point_of_row.ravel()[edge], labels, self._wall_normals)
        self._tree = KDTree(points)
        self._wall_tree = KDTree(self._wall_points)
        self._walls = self._patches() if self.has_normals and dimension > 1 else _UnknownWalls()
        if self.has_normals and self._faces_inward(points):
            raise InputError(f"The normals in {name} point into the domain. Reverse them.")

    def _faces_inward(self, points: Floats) -> bool:
        """Tell whether most normals point towards the points around them."""
        _, neighbours = self._tree.query(self._wall_points, _SIDE_NEIGHBOURS)
        offsets = points[neighbours] - self._wall_points[:, None]
        heights = (offsets * self._wall_normals[:, None]).sum(axis=2).mean(axis=1)
        return np.sign(heights).mean() > 0

    def _patches(self) -> Walls:
        """Return a small piece of tangent plane at each boundary point."""
        centres = self._wall_points
        tangents = np.linalg.svd(self._wall_normals[:, None])[2][:, 1:]
        tangents = tangents * _PATCH_SIZE * self.pitch(centres)[:, None, None]
        corners = centres[:, None] + np.array(_PATCH_CORNERS[centres.shape[1]]) @ tangents
        return Facets(corners, self._wall_normals)

    def pitch(self, points: Floats) -> Floats:
        neighbour = min(_PITCH_NEIGHBOURS * points.shape[1], self._tree.n)
        distances, _ = self._tree.query(points, [neighbour])
        return distances[:, 0]

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        """A point is inside if it is among the cloud's, and not beyond the nearest wall.

        The margin always grows the cloud, whose boundary is too vague to be shrunk.
        """
        distance, closest = self._tree.query(points)
        among = distance < self.pitch(self._tree.data[closest])
        boxed = ((points >= self.low - margin) & (points <= self.high + margin)).all(axis=1)
        gap, wall = self._wall_tree.query(points)
        height = ((points - self._wall_points[wall]) * self._wall_normals[wall]).sum(axis=1)
        wall_is_closest = gap <= distance * (1 + _TIE)
        beyond = wall_is_closest & (height > _BULGE * gap + margin.max(initial=0.0))
        return boxed & among & ~beyond

    def walls(self) -> Walls:
        return self._walls

    def solid(self) -> None:
        return None

    def own_points(self, share: Share, unit: Floats, points: Points) -> Rim:
        count = len(self._samples.identity)
        samples = self._samples.subset(np.arange(count)[share(count)])
        return Rim(samples, np.broadcast_to(samples.coordinates[:, None], samples.normals.shape))
