"""The smooth surface that some facets stand for. Not collective.

The facets need not be closed or face one way. Their vertices are taken to lie on the surface, and
each side is bent into a parabola: by the normals at its ends, or by a mesh's nodes of higher order.
"""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.facets import TINY
from gpmpi.geometry.patches import Curvature, Patches
from gpmpi.geometry.polyhedra import Ridges, components, spans, turned, unit_normals
from gpmpi.geometry.quadratic import side_count, tangents_at

_SHARPEST = float(np.arccos(SMOOTH))
_COPLANAR = 5e-4  # Radians, as between facets that were written in single precision.
_WIDER = 3.0  # A plate that is so many times wider than all its neighbours is meant to be flat.
_FEWEST_PLATES = 4  # In a curve. Fewer slight bends are meant as they are.
_RELAXATIONS = 24  # Of the normals at the rim of a piece, each of which halves their error.
_PARALLEL = 0.05  # The square of the angle below which the two sides of an edge count as one.
_TANGENT = 0.985  # Curved elements whose normals agree better than this, 10 degrees, meet smoothly.
_STRAIGHT = 1e-9  # Of a side: a smaller bulge is rounding.
# Times the bulge and the squared angle of a side: how far its parabola may be from the surface. On
# a circle it is 1/64. Normals that are only estimated add to that.
_DOUBT_IF_GIVEN = 1 / 48
_DOUBT_IF_ESTIMATED = 1 / 12
_DOUBT_OF_A_TWIST = 1 / 30  # Times the length and the twist of a side, which no parabola follows.


def _unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(TINY)


def _sides_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what is given for each facet's corners at the start and at the end of its sides."""
    count = side_count(values.shape[1])
    return values[:, :count], np.roll(values, -1, axis=1)[:, :count]


def facing_alike(cells: Ints) -> Ints:
    """Return the cells, turned so that any two which alone share a ridge face the same way."""
    ridges = Ridges(cells)
    return turned(cells, ridges.sheets(ridges.unbranched())[1])


def _pieces(corners: Floats, cells: Ints, sharpest: float) -> Ints:
    """Return the smooth piece that each facet is in, or -1 if it is meant to be flat.

    A *plate* is a set of facets in one plane, and a piece is joined by slight bends between plates.
    """
    dimension = cells.shape[1]
    sides = Ridges(cells).unbranched()
    pairs = sides // dimension
    normals = unit_normals(corners)
    turns = np.arccos((normals[pairs[:, 0]] * normals[pairs[:, 1]]).sum(axis=1).clip(-1, 1))
    plate = components(pairs[turns < _COPLANAR], len(cells))
    is_slight = (turns < sharpest) & (plate[pairs[:, 0]] != plate[pairs[:, 1]])
    bends = plate[pairs[is_slight]]
    areas = np.bincount(plate, np.linalg.norm(spans(corners), axis=1))
    widest_beside = np.zeros(len(areas))  # Both are as long as their bend, so areas are widths.
    np.maximum.at(widest_beside, bends, areas[bends[:, ::-1]])
    is_bent = areas <= _WIDER * widest_beside
    piece = components(bends[is_bent[bends].all(axis=1)], len(areas))
    is_curve = np.bincount(piece) >= _FEWEST_PLATES
    return np.where(is_curve[piece], piece, -1)[plate]


def _corner_weights(corners: Floats) -> Floats:
    """Return those that make a vertex's normal exact on a sphere (Max, J. Graph. Tools 1999)."""
    squares = np.square(np.roll(corners, -1, axis=1) - corners).sum(axis=2).clip(TINY**0.25)
    sizes = np.linalg.norm(spans(corners), axis=1, keepdims=True)
    return sizes / (squares if corners.shape[1] == 2 else squares * np.roll(squares, 1, axis=1))


def _corner_normals(corners: Floats, cells: Ints, pieces: Ints) -> Floats:
    """Return the surface's normal at each facet's corners, which all facets of a piece share.

    At the rim of a piece the facets lie to one side, and their mean is biased. There the normal is
    turned until each side is at right angles to the sum of those at its ends, as on a sphere.
    """
    dimension = cells.shape[1]
    _, knots = np.unique(cells + pieces[:, None] * (cells.max() + 1), return_inverse=True)
    normals = np.zeros((knots.max() + 1, dimension))
    np.add.at(normals, knots, _corner_weights(corners)[..., None] * unit_normals(corners)[:, None])
    normals = _unit(normals)
    ridges = Ridges(knots)
    rim = np.unique(ridges.ends[ridges.counts == 1])
    starts, ends = (each.ravel() for each in _sides_of(knots))
    ways = _unit(np.subtract(*_sides_of(corners))).reshape(-1, dimension)
    own, other = np.r_[starts, ends], np.r_[ends, starts]
    ways = np.tile(ways, (2, 1))[np.isin(own, rim)]
    own, other = own[np.isin(own, rim)], other[np.isin(own, rim)]
    across = ways - normals[own] * (ways * normals[own]).sum(axis=1, keepdims=True)
    stiffness = np.zeros((len(normals), dimension, dimension))
    np.add.at(stiffness, own, across[:, :, None] * across[:, None])
    compliance = np.linalg.pinv(stiffness[rim], _PARALLEL**2, hermitian=True)
    for _ in range(_RELAXATIONS):
        pulls = np.zeros_like(normals)
        twists = ((normals[own] + normals[other]) * ways).sum(axis=1, keepdims=True)
        np.add.at(pulls, own, across * twists)
        normals[rim] = _unit(normals[rim] - (compliance @ pulls[rim, :, None])[..., 0] / 2)
    return normals[knots]


def _shared_bulges(cells: Ints, normals: Floats, rises: Floats) -> Floats:
    """Return bulges that have these ``rises`` along the ``normals``, in all facets at each side."""
    if cells.shape[1] == 2:
        return rises[..., None] * normals
    ridges = Ridges(cells)
    side = ridges.of_side.reshape(cells.shape)
    matrices = np.zeros((len(ridges.counts), 3, 3))
    pulls = np.zeros((len(ridges.counts), 3))
    np.add.at(matrices, side, normals[..., :, None] * normals[..., None, :])
    np.add.at(pulls, side, rises[..., None] * normals)
    return (np.linalg.pinv(matrices, _PARALLEL, hermitian=True) @ pulls[..., None])[side, :, 0]


def _curvature(corners: Floats, bulges: Floats, pieces: Ints, doubts: Floats) -> Curvature:
    """Return it, given each side's doubt."""
    curved = pieces >= 0
    sizes = np.linalg.norm(spans(corners), axis=1)
    doubt = np.sqrt((np.square(doubts).mean(axis=1) * curved) @ sizes / sizes.sum())
    return Curvature(Patches(corners[curved], bulges[curved], pieces[curved]), pieces, float(doubt))


def estimated(vertices: Floats, cells: Ints, sharpest: float = _SHARPEST) -> Curvature:
    """Return the curvature of flat facets. A bend by ``sharpest`` radians or more is an edge."""
    cells = facing_alike(cells)
    corners = vertices[cells]
    pieces = _pieces(corners, cells, sharpest)
    curved = pieces >= 0
    if not curved.any():
        return Curvature.flat(len(cells))
    normals = np.repeat(unit_normals(corners)[:, None], cells.shape[1], axis=1)
    normals[curved] = _corner_normals(corners[curved], cells[curved], pieces[curved])
    first, last = _sides_of(normals)
    ways = np.subtract(*_sides_of(corners)[::-1])
    lengths = np.linalg.norm(ways, axis=2)
    angles = 2 * np.arcsin(((last - first) * _unit(ways)).sum(axis=2) / 2)
    rises = lengths / 2 * np.tan(angles / 4)
    twists = ((last + first) * _unit(ways)).sum(axis=2)
    doubts = np.hypot(_DOUBT_IF_ESTIMATED * rises * angles**2, _DOUBT_OF_A_TWIST * lengths * twists)
    return _curvature(corners, _shared_bulges(cells, _unit(first + last), rises), pieces, doubts)


def _normals_at_ridges(corners: Floats, bulges: Floats) -> Floats:
    """Return each curved facet's normal at its ends (2-D), or in the middle of its sides."""
    dimension = corners.shape[1]
    places = np.eye(dimension)
    if dimension == 3:
        places = (places + np.roll(places, -1, axis=0)) / 2
    normals = []
    for place in places:
        tangents = tangents_at(corners, bulges, np.tile(place, (len(corners), 1)))
        normals.append(unit_normals(np.concatenate([0 * tangents[:, :1], tangents], axis=1)))
    return np.stack(normals, axis=1)


def given(vertices: Floats, cells: Ints, bulges: Floats) -> Curvature:
    """Return the curvature of facets with these ``bulges``. They must be ``facing_alike``."""
    corners = vertices[cells]
    lengths = np.linalg.norm(np.subtract(*_sides_of(corners)), axis=2)
    rises = np.abs((bulges * unit_normals(corners)[:, None]).sum(axis=2))
    curved = (rises > _STRAIGHT * lengths).any(axis=1)
    if not curved.any():
        return Curvature.flat(len(cells))
    sides = Ridges(cells).unbranched()
    first, second = _normals_at_ridges(corners, bulges).reshape(-1, cells.shape[1])[sides.T]
    pairs = sides // cells.shape[1]
    is_smooth = ((first * second).sum(axis=1) > _TANGENT) & curved[pairs].all(axis=1)
    pieces = np.where(curved, components(pairs[is_smooth], len(cells)), -1)
    angles = 8 * rises / lengths.clip(TINY)
    return _curvature(corners, bulges, pieces, _DOUBT_IF_GIVEN * rises * angles**2)
