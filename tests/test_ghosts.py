"""Ghost exchanges against a plain gather, and the lifetime of the star forests behind them."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from helpers import launch
from mpi4py import MPI
from scipy.sparse import random_array

from gpmpi.parallel import stars
from gpmpi.parallel.collective import traffic
from gpmpi.parallel.ghosts import Ghosts

TOTAL = 60
NUMBERS = [np.float64, np.float32, np.int64, np.int32, np.uint8, np.complex128, np.bool_]
TRAILING = [(), (1,), (3,), (2, 2), (0,)]


def scattered(comm, layout="even"):
    """Return ghosts for random indices with repeats, those indices, and the rows owned here."""
    bounds = np.arange(comm.size + 1) * TOTAL // comm.size
    if layout == "first owns nothing" and comm.size > 1:
        bounds[1] = 0
    if layout == "first owns all":
        bounds[1:] = TOTAL
    count = 0 if layout == "last asks nothing" and comm.rank == comm.size - 1 else 50
    wanted = np.random.default_rng(comm.rank).integers(TOTAL, size=count)
    own = slice(*bounds[comm.rank : comm.rank + 2].tolist())
    return Ghosts(comm, own.stop - own.start, wanted), wanted, own


@pytest.fixture(params=["even", "first owns nothing", "first owns all", "last asks nothing"])
def case(comm, request):
    return scattered(comm, request.param)


def table(rows, trailing, dtype, seed=0):
    numbers = np.random.default_rng(seed).uniform(0, 50, (rows, *trailing))
    return numbers > 35 if dtype is np.bool_ else numbers.astype(dtype)


def test_numbering(comm, case):
    ghosts, wanted, own = case
    mine = np.arange(own.start, own.stop)
    assert np.array_equal(ghosts.indices, np.setdiff1d(wanted, mine))
    assert np.array_equal(ghosts.names, np.concatenate([mine, ghosts.indices]))
    assert np.array_equal(ghosts.names[ghosts.sites], wanted)
    assert np.array_equal(ghosts.localise(ghosts.names), np.arange(len(ghosts)))
    everyones = np.concatenate(comm.allgather(ghosts.indices))
    assert np.array_equal(ghosts.first + ghosts.asked, np.intersect1d(everyones, mine))


def test_extend_is_a_gather(case):
    ghosts, _, own = case
    for dtype in [*NUMBERS, "S3"]:
        for trailing in TRAILING:
            whole = table(TOTAL, trailing, dtype)
            for rows in (whole[own], np.asfortranarray(whole)[own], whole.repeat(2, 0)[::2][own]):
                extended = ghosts.extend(rows)
                assert extended.dtype == whole.dtype and extended.flags.c_contiguous
                assert np.array_equal(extended, whole[ghosts.names])


def test_extend_keeps_every_bit(case):
    """Integers travel as doubles, and these are the patterns of signalling NaNs."""
    ghosts, _, own = case
    whole = 0x7FF0000000000001 + np.arange(TOTAL)
    assert np.array_equal(ghosts.extend(whole[own]), whole[ghosts.names])


def test_collect_adds_in_the_order_of_the_ranks(comm, case):
    ghosts, _, own = case
    for dtype in NUMBERS:
        for trailing in TRAILING:
            extended = table(len(ghosts), trailing, dtype, seed=comm.rank)
            expected = np.zeros((TOTAL, *trailing), dtype)
            expected[own] = extended[: ghosts.size]
            for names, terms in comm.allgather((ghosts.indices, extended[ghosts.size :])):
                expected[names] += terms
            assert np.array_equal(ghosts.collect(extended), expected[own])
            assert np.array_equal(extended[: ghosts.size], expected[own])


@pytest.mark.parametrize("density", [0, 0.03, 0.5])
def test_rows_are_those_of_the_whole_matrix(case, density):
    ghosts, _, own = case
    whole = random_array((TOTAL, 40), density=density, format="csr", rng=1)
    fetched = ghosts.rows(whole[own][ghosts.asked])
    assert fetched.indices.dtype == fetched.indptr.dtype == np.int32
    assert np.array_equal(fetched.toarray(), whole.toarray()[ghosts.indices])


def test_the_given_indices_are_let_go(comm):
    for use in (Ghosts.localise, lambda ghosts, _: ghosts.sites):
        wanted = np.arange(comm.size, dtype=np.int64)
        ghosts = Ghosts(comm, 1, wanted)
        use(ghosts, wanted)
        watched = weakref.ref(wanted)
        del wanted
        assert watched() is None
        assert np.array_equal(ghosts.names[ghosts.sites], np.arange(comm.size))


def test_one_rank_copies_nothing_and_starts_no_petsc():
    script = """
import sys
import numpy as np
from mpi4py import MPI
from scipy.sparse import csr_array
from gpmpi.parallel.ghosts import Ghosts
wanted, own = np.arange(5, dtype=np.int32), np.ones(5)
ghosts = Ghosts(MPI.COMM_WORLD, 5, wanted)
assert ghosts.sites is wanted and ghosts.extend(own) is own and ghosts.collect(own).base is own
assert ghosts.rows(csr_array((0, 5))).shape == (0, 5)
assert "petsc4py" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("beginning", "ending"), [("", ""), ("", "part.Free()"), ("import gpmpi.parallel.petsc", "")]
)
def test_part_of_the_world_exchanges_and_ends_quietly(beginning, ending):
    script = f"""
import numpy as np
from mpi4py import MPI
from gpmpi.parallel.ghosts import Ghosts
{beginning}
world = MPI.COMM_WORLD
part = world.Split(min(world.rank, 1))
ghosts = Ghosts(part, 1, np.arange(part.size))
assert ghosts.extend(np.full((1, 3), part.rank))[ghosts.sites, 0].tolist() == [*range(part.size)]
assert world.bcast(world.rank) == 0
if world.rank == 1:
    del ghosts
{ending}
"""
    done = launch(3, "-c", script)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.mpi
def test_ranks_that_are_not_neighbours_do_not_wait():
    """The last rank begins its exchange only after the first has finished its own."""
    comm = MPI.COMM_WORLD
    last = comm.size - 1
    ghosts = Ghosts(comm, 1, np.arange(last if comm.rank < last else 0))
    if comm.rank == last:
        comm.recv(source=0)
    ghosts.collect(ghosts.extend(np.ones(1)))
    if comm.rank == 0:
        comm.send("done", last)


@pytest.mark.mpi
def test_exchanges_are_counted_once():
    """The scaling benchmark adds PETSc's count, of both sends and receipts, to that of routes."""
    from gpmpi.parallel.petsc import PETSc

    comm = MPI.COMM_WORLD
    ghosts = Ghosts(comm, 10, 10 * ((comm.rank + 1) % comm.size) + np.arange(4))
    before = traffic.messages, traffic.bytes
    PETSc.Log.begin()
    with PETSc.Log.Event("exchange") as event:
        ghosts.extend(np.ones((10, 3)))
    counted = event.getPerfInfo()
    assert (counted["numMessages"], counted["messageLength"]) == (2, 2 * 4 * 3 * 8)
    assert (traffic.messages, traffic.bytes) == before


@pytest.mark.mpi
def test_forests_go_once_every_rank_has_dropped_them():
    comm = MPI.COMM_WORLD.Dup()
    lasting, _, own = scattered(comm)
    whole = np.arange(TOTAL)
    held = []
    forests = []
    for step in range(100):
        held.append(scattered(comm)[0])
        forests.append(held[-1]._forest._forest)
        if step % (3 + 2 * comm.rank) == 0:
            held.clear()
        assert sum(map(bool, forests)) <= 2 + 2 * comm.size
    assert np.array_equal(lasting.extend(whole[own]), lasting.names)

    held.append(held)  # A cycle, which one rank collects sooner than the others.
    del held
    if comm.rank == 0:
        gc.collect()
    scattered(comm)
    gc.collect()
    scattered(comm)
    assert not any(forests)
    assert len(stars._keeper(comm)._kept) == 2
    comm.Free()
    assert not lasting._forest._forest


@pytest.mark.mpi
def test_freed_communicators_give_back_their_contexts():
    """MPICH has 2048 of them, and the forests of one communicator take two."""
    world = MPI.COMM_WORLD
    for _ in range(1100):
        part = world.Split(world.rank // 2, -world.rank)
        ghosts = Ghosts(part, 1, np.arange(part.size))
        assert np.array_equal(ghosts.extend(np.array([part.rank])), ghosts.names)
        part.Free()
