import numpy as np
import pytest
from helpers import cloud_of, gathered, grid, scattered
from mpi4py import MPI
from scipy.sparse import csr_array, vstack

import gpmpi
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.factor import factor_columns, independent
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.layout import Layout, State
from gpmpi.gp.sparsity import Pattern, Sparsity, local_spacing
from gpmpi.parallel.collective import share
from gpmpi.spatial.ordering import maximin

KERNEL = Kernel("matern", (0.2, 0.2), 2.5)
FUNCTIONALS = (Functional.value(2), Functional((((2, 0), 1.0), ((0, 2), 1.0))))


def factor(comm, points, pattern):
    """Return Uᵀ and Θ, with the Laplacian measured only where x > 0.2."""
    cloud = cloud_of(comm, points)
    layout = Layout.of(comm, (FUNCTIONALS,), cloud.coordinates[:, :1] > [-1, 0.2])
    sparsity = Sparsity.of(cloud, maximin(cloud), local_spacing(cloud), pattern)
    columns = factor_columns(sparsity, layout, independent(layout, [KERNEL])).rows
    rows = csr_array(
        (columns.entries, columns.columns, columns.starts),
        (layout.size, comm.allreduce(layout.size)),
    )
    points, index = gathered(comm, cloud.coordinates), gathered(comm, layout.global_index(0))
    return vstack(comm.allgather(rows)).toarray(), gram_matrix(
        KERNEL, FUNCTIONALS, points, index, points, index
    )


def divergence(rows, gram):
    whitened = rows @ gram @ rows.T
    return (np.trace(whitened) - np.linalg.slogdet(whitened)[1] - len(gram)) / 2


@pytest.mark.parametrize("values_first", [False, True])
@pytest.mark.parametrize("supernode", [1, 16])
def test_full_pattern_is_exact(comm, values_first, supernode):
    rows, gram = factor(comm, grid(7), Pattern(49, None, supernode, values_first))
    np.testing.assert_allclose(rows @ gram @ rows.T, np.eye(len(gram)), atol=1e-9)


@pytest.mark.parametrize("values_first", [False, True])
def test_divergence_falls_with_rho(values_first):
    errors = [
        divergence(*factor(MPI.COMM_SELF, grid(20), Pattern(None, rho, 1, values_first)))
        for rho in (2, 3, 4, 5)
    ]
    assert np.all(np.diff(errors) < 0) and errors[-1] < errors[0] / 20, errors


def test_more_neighbours_and_supernodes_both_help():
    plain, more, united = (
        divergence(*factor(MPI.COMM_SELF, grid(20), Pattern(m, None, size)))
        for m, size in ((10, 1), (20, 1), (10, 16))
    )
    assert more < plain / 2 and united < 0.8 * plain


def test_columns_have_unit_variance_on_any_pattern(comm):
    rows, gram = factor(comm, grid(15), Pattern(6, None, 4))
    np.testing.assert_allclose(np.diag(rows @ gram @ rows.T), 1, rtol=1e-7)


@pytest.mark.mpi
@pytest.mark.parametrize("pattern", [Pattern(12, None, 16), Pattern(None, 3, 8, True)])
@pytest.mark.parametrize("points", [scattered(500), grid(21), scattered(2)], ids=len)
def test_factor_is_the_same_to_the_bit_on_any_ranks(points, pattern):
    assert np.array_equal(
        factor(MPI.COMM_WORLD, points, pattern)[0], factor(MPI.COMM_SELF, points, pattern)[0]
    )


def test_a_field_may_live_on_part_of_the_points(comm):
    cloud = cloud_of(comm, grid(6))
    support = cloud.coordinates[:, :1] > [-1, 0.5]
    layout = Layout.of(comm, (FUNCTIONALS[:1],) * 2, support)
    sparsity = Sparsity.of(cloud, maximin(cloud), local_spacing(cloud), Pattern(36, None, 4))
    rows = factor_columns(sparsity, layout, independent(layout, [KERNEL] * 2)).rows
    own = csr_array((rows.entries, rows.columns, rows.starts), (layout.size, 54))
    index = gathered(comm, layout.global_index(1))
    second = index[index >= 0]
    rows = vstack(comm.allgather(own)).toarray()[np.ix_(second, second)]
    points = gathered(comm, cloud.coordinates)[index[:, 0] >= 0]
    numbers = np.arange(18)[:, None]
    gram = gram_matrix(KERNEL, FUNCTIONALS[:1], points, numbers, points, numbers)
    np.testing.assert_allclose(rows @ gram @ rows.T, np.eye(18), atol=1e-9)
    state = State(layout, np.ones(layout.size), np.empty(0)).shifted(np.array([1.0, 2.0]))
    np.testing.assert_array_equal(state.values, support * [2, 3])


def test_public_factor_against_dense(comm):
    points, x, mine = scattered(120), np.random.default_rng(1).normal(size=120), share(comm, 120)
    s = 3**0.5 * np.linalg.norm((points[:, None] - points) / [0.3, 0.1], axis=2)
    gram = 4 * ((1 + s) * np.exp(-s) + 0.01 * np.eye(120))
    keys = {"nu": 1.5, "lengthscale": [0.3, 0.1], "amplitude": 2, "nugget": 0.01, "neighbours": 120}
    found = gpmpi.SparseFactor(points[mine], comm=comm, **keys)
    np.testing.assert_allclose(found.multiply(x[mine]), (gram @ x)[mine], atol=1e-9)
    np.testing.assert_allclose(found.solve(x[mine]), np.linalg.solve(gram, x)[mine], atol=1e-9)
    assert found.log_determinant == pytest.approx(np.linalg.slogdet(gram)[1])
    draws = np.array([gathered(comm, found.sample(seed)) for seed in range(40)])
    assert np.mean(draws * np.linalg.solve(gram, draws.T).T) == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(
        draws[3], gpmpi.SparseFactor(points, comm=MPI.COMM_SELF, **keys).sample(3), atol=1e-10
    )
