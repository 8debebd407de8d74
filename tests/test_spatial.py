import numpy as np
import pytest
from helpers import cloud_of, gathered, grid, launch, scattered
from mpi4py import MPI

from gpmpi.arrays import scramble
from gpmpi.parallel.collective import share
from gpmpi.parallel.sorting import sorted_places
from gpmpi.spatial.curve import Curve
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.ordering import maximin

SETS = {
    "random": scattered(1500),
    "grid": grid(33),
    "cube": grid(9, 3),
    "line": grid(300, 1),
    "graded": scattered(900) ** 4,
    "two points": scattered(2),
}


def squares(points, centre, period=np.inf):
    gaps = np.abs(points - centre)
    return np.square(np.minimum(gaps, period - gaps)).sum(axis=1)


def check_ordering(comm, points, periodic=None):
    cloud = cloud_of(comm, points, periodic)
    ordering = maximin(cloud)
    points, place, scale = (
        gathered(comm, rows) for rows in (cloud.points, ordering.place, ordering.scale)
    )
    distance, tie = np.full(len(points), np.inf), scramble(np.arange(len(points)))
    chosen = np.argmin(squares(points, (points.min(axis=0) + points.max(axis=0)) / 2))
    for k in range(len(points)):
        assert place[chosen] == k
        assert k == 0 or scale[chosen] == np.sqrt(distance[chosen])
        distance = np.minimum(distance, squares(points, points[chosen], cloud.metric.period))
        distance[chosen] = -1
        chosen = np.lexsort((tie, distance))[-1]


@pytest.mark.parametrize("name", SETS)
def test_ordering_matches_brute_force(comm, name):
    check_ordering(comm, SETS[name])


def test_ordering_wraps_around(comm):
    check_ordering(comm, scattered(700), np.array([True, False]))


@pytest.mark.parametrize("ranks", [4, 5])
def test_ordering_on_more_ranks(ranks):
    done = launch(ranks, "-m", "mpi4py", __file__)
    assert (done.returncode, done.stdout) == (0, f"{len(SETS)} sets on {ranks} ranks\n"), (
        done.stderr
    )


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("radius", [np.inf, 0.11])
def test_earlier_neighbours_match_brute_force(comm, name, radius):
    cloud = cloud_of(comm, SETS[name])
    place = maximin(cloud).place
    found = nearest(cloud, cloud.points, 12, radius, (place, place))
    points, places = gathered(comm, cloud.points), gathered(comm, place)
    for i, point in enumerate(cloud.points):
        square = squares(points, point)
        near = np.flatnonzero((places < place[i]) & (square <= radius**2))
        wanted = near[np.argsort(square[near], kind="stable")][:12]
        assert found.indices[found.starts[i] : found.starts[i + 1]].tolist() == wanted.tolist()


@pytest.mark.parametrize("name", ["graded", "grid"])
def test_partition_is_balanced_and_the_same_on_any_ranks(comm, name):
    cloud, alone = cloud_of(comm, SETS[name]), cloud_of(MPI.COMM_SELF, SETS[name])
    assert np.ptp(np.diff(cloud.offsets)) <= 1
    assert np.array_equal(gathered(comm, cloud.coordinates), alone.coordinates)


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_curve_moves_one_cell_at_a_time(dimension):
    centres = grid(16, dimension) * 15 / 16 + 1 / 32
    path = centres[np.argsort(Curve(1.0, dimension).keys(centres))]
    np.testing.assert_allclose(np.abs(np.diff(path, axis=0)).sum(axis=1), 1 / 16)


def test_sorting_with_many_ties(comm):
    major, mine = np.random.default_rng(0).integers(0, 4, 5000), share(comm, 5000)
    places = gathered(comm, sorted_places(comm, major[mine], np.arange(5000)[mine]))
    assert np.array_equal(np.argsort(places), np.argsort(major, kind="stable"))


if __name__ == "__main__":
    for each in SETS.values():
        check_ordering(MPI.COMM_WORLD, each)
    if MPI.COMM_WORLD.rank == 0:
        print(f"{len(SETS)} sets on {MPI.COMM_WORLD.size} ranks")
