"""Points for walls and layers that are thinner than the spacing. Not collective.

Each face keeps its own points, and a third sheet of them lies between the two. No spacing across is
needed beyond that, since so thin a body is close to a polynomial through its thickness.
"""

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints, scramble
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples

_THINNEST = 20.0  # Roundings. Faces that are nearer to each other are one.
_THIN = 2.6  # Clearances, or 1.4 spacings and more. Interior points find no room in less.
_HALVINGS = 16  # Of that, down to which the other face is sought,
_BISECTIONS = 5  # and then found.
_CLEAR = 0.25  # Of the thickness: how far from every face a point between two must be.


def on_two_sheets(region: Region, samples: Samples, first: Ints, second: Indices) -> Flags:
    """Tell which pairs of points lie on the two faces of a wall or a layer."""
    places, _, parts, normals, _ = samples
    result = (parts[first, 0] >= 0) & (parts[second, 0] >= 0)
    first, second = first[result], second[result]
    normals = normals * (parts >= 0)[..., None]
    cosines = normals[first] @ normals[second].swapaxes(1, 2)
    differ = parts[first, :, None] != parts[second, None]
    is_interface = region.across(parts) >= 0
    has_interface = is_interface[first, :, None] | is_interface[second, None]
    are_parallel = (cosines < -SMOOTH) | (differ & has_interface & (cosines > SMOOTH))
    extent = region.high - region.low
    ways = places[second] - places[first]
    ways -= np.round(ways / extent) * extent * region.periodic
    gaps = np.abs(normals[first] @ ways[..., None])
    result[result] = (are_parallel & (gaps > _THINNEST * region.rounding.max())).any(axis=(1, 2))
    return result


def _stay(region: Region, points: Floats, zones: Indices) -> Flags:
    is_inside = region.inside(points, np.zeros(points.shape[1]), outward=True)
    return is_inside & (region.zones.plainly(points) == zones)


def _depths(region: Region, places: Floats, ways: Floats, zones: Indices) -> Floats:
    """Return the share of each way after which it has left its zone. It does so before its end."""
    high = np.ones(len(places))
    for share in 0.5 ** np.arange(1, _HALVINGS):
        rows = np.flatnonzero(high == 2 * share)
        high[rows[~_stay(region, places[rows] + share * ways[rows], zones[rows])]] = share
    low = high / 2
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        stays = _stay(region, places + middle[:, None] * ways, zones)
        low = np.where(stays, middle, low)
        high = np.where(stays, high, middle)
    return low


def between_faces(region: Region, samples: Samples, clearance: Floats) -> tuple[Samples, Ints]:
    """Return points halfway through whatever is thin behind these, and the row of each."""
    is_on_a_face = (samples.parts >= 0).sum(axis=1) == 1
    across = region.across(samples.parts[:, 0])
    own = np.flatnonzero(is_on_a_face)
    other = np.flatnonzero(is_on_a_face & (across >= 0))
    rows = np.r_[own, other]
    zones = np.r_[samples.zones[own], across[other]]
    inward = np.r_[-samples.normals[own, 0], samples.normals[other, 0]]
    ways = (
        inward * (_THIN * clearance[rows] / np.linalg.norm(inward / region.unit, axis=1))[:, None]
    )
    places = samples.coordinates[rows]
    thin = np.flatnonzero(
        ~_stay(region, places + ways, zones) | ~_stay(region, places + ways / 2, zones)
    )
    places, ways, zones, rows = places[thin], ways[thin], zones[thin], rows[thin]
    ways *= _depths(region, places, ways, zones)[:, None]
    middles = places + ways / 2
    margins = _CLEAR * np.linalg.norm(ways / region.unit, axis=1, keepdims=True) * region.unit
    is_clear = region.inside(middles, margins, outward=False) & region.zones.are_clear(
        middles, zones, margins
    )
    identity = scramble(samples.identity[rows] + zones)
    return Samples.inside(middles, identity, zones).subset(is_clear), rows[is_clear]
