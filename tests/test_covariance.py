import math
from functools import cache
from itertools import product

import mpmath
import numpy as np
import pytest
import sympy
from helpers import scattered

from gpmpi.errors import ConvergenceError
from gpmpi.gp.blocks import PROBE, Blocks, Task
from gpmpi.gp.conditioning import regress
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.kernels import Functional, Kernel, Term, plain

VALUE, SLOPE = Functional.value(2), Functional.derivative((0, 1))
LAPLACIAN = Functional((((2, 0), 1.0), ((0, 2), 1.0)))
MIXED = Functional((((1, 1), 1.0), ((1, 0), -2.5)))
X = sympy.symbols("x y", real=True)


def symbolic(kernel):
    """Return the kernel as a function of the displacement, from the textbook formula."""
    square = sum(
        (x / sympy.Rational(length)) ** 2 for x, length in zip(X, kernel.lengthscale, strict=True)
    )
    if kernel.family == "gaussian":
        return sympy.exp(-square / 2)
    p = int(kernel.nu)
    s = sympy.sqrt((2 * p + 1) * square)
    terms = (
        sympy.Rational(math.perm(p + i, 2 * i), math.factorial(i)) * (2 * s) ** (p - i)
        for i in range(p + 1)
    )
    return sympy.exp(-s) * sum(terms) / math.perm(2 * p, p)


def covariance(kernel, first, second):
    """Return it as a function of the displacement, to be called with enough digits."""
    k = symbolic(kernel)
    terms = (
        sympy.Rational(a * b)
        * (-1) ** sum(beta)
        * k.diff(X[0], alpha[0] + beta[0], X[1], alpha[1] + beta[1])
        for alpha, a in first.terms
        for beta, b in second.terms
    )
    function = sympy.lambdify(X, sum(terms), "mpmath", cse=True)
    return lambda x, y: function(
        mpmath.mpf(x) + mpmath.mpf(10) ** -45, mpmath.mpf(y)
    )  # The limit at zero.


@pytest.mark.parametrize("nu", [1.5, 2.5, 3.5, 4.5, 6.5, math.inf])
def test_derivatives_match_symbolic_ones(nu):
    kernel = Kernel("matern" if nu < math.inf else "gaussian", (0.5, 1.25), nu, amplitude=2.0)
    functionals = tuple(f for f in (VALUE, SLOPE, LAPLACIAN, MIXED) if kernel.admits(f.order))[
        :: 1 + (nu > 3)
    ]
    points = np.array([[0.0, 0.0], [1e-3, 2e-3], [0.3, -0.4], [2.0, 3.0]])
    index = np.arange(4 * len(functionals)).reshape(4, -1)
    gram = gram_matrix(kernel, functionals, points, index, points[:1], index[:1])
    with mpmath.workdps(250):
        for f, g in np.ndindex(len(functionals), len(functionals)):
            exact = covariance(kernel, functionals[f], functionals[g])
            wanted = [4 * float(exact(*point)) for point in points]
            np.testing.assert_allclose(gram[index[:, f], g], wanted, rtol=1e-12, atol=1e-30)


def last_regression(kernel, functionals, points, probe=False):
    columns = np.arange(len(points) * len(functionals), dtype=np.int32).reshape(len(points), -1)
    rows = np.full_like(columns, -1)
    rows[-1, -1] = 0
    if probe:
        columns[-1] = PROBE
    sites = np.arange(len(points), dtype=np.int32)
    blocks = Blocks(
        np.array([0, len(points)]),
        sites,
        sites >= 0,
        points * kernel.stretch,
        columns,
        rows,
        np.full(2, np.inf),
        np.empty((len(points), 0)),
    )
    return regress([Task((kernel,), plain(functionals), blocks)], 1)


def test_regression_is_right_where_float64_is_singular():
    kernel, functionals, points = (
        Kernel("matern", (3.0, 3.0), 4.5),
        (VALUE, LAPLACIAN),
        scattered(12) / 16,
    )
    with mpmath.workdps(250):
        table = [[covariance(kernel, f, g) for g in functionals] for f in functionals]
        slots = [(mpmath.matrix(point), f) for point in points.tolist() for f in range(2)]
        gram = mpmath.matrix([[table[f][g](*(a - b)) for b, g in slots] for a, f in slots])
        column = np.array(mpmath.lu_solve(gram, [0] * 23 + [1]).tolist(), float)[:, 0]
    assert np.linalg.cond(np.array(gram.tolist(), float)) > 1e16
    found = last_regression(kernel, functionals, points)
    np.testing.assert_allclose(found.rows.entries, column / column[-1], rtol=1e-7)
    assert found.variance[0] == pytest.approx(1 / column[-1], rel=1e-8, abs=0)


UNLIKE = (Kernel("matern", (3.0, 3.0), 4.5, 2.0), Kernel("matern", (2.0, 4.0), 2.5, 0.3))
EQUATION = (Term(0, LAPLACIAN, 2), Term(0, SLOPE, 3), Term(1, SLOPE, 4))
COMBINATIONS = ((Term(0, VALUE, 0),), (Term(1, VALUE, 1),), EQUATION)


def joint_regression(points, a, b):
    """Each point has u, p and Δu + a ∂u/∂y + b ∂p/∂y. Regress the last on all before it."""
    coefficients = np.column_stack([np.ones((len(points), 3)), a, b])
    columns = np.arange(3 * len(points), dtype=np.int32).reshape(-1, 3)
    rows = np.where(columns == columns.max(), 0, -1).astype(np.int32)
    sites = np.arange(len(points), dtype=np.int32)
    listed = (np.array([0, len(points)]), sites, sites >= 0)
    stretched = points * UNLIKE[0].stretch
    blocks = Blocks(*listed, stretched, columns, rows, np.full(2, np.inf), coefficients)
    return regress([Task(UNLIKE, COMBINATIONS, blocks)], 1), coefficients


def test_combinations_of_unlike_fields_with_coefficients_by_point():
    points = scattered(7) / 16
    found, coefficients = joint_regression(points, *scattered(7, seed=1).T * 10)
    with mpmath.workdps(250):
        exact = cache(lambda field, f, g: covariance(UNLIKE[field], f, g))
        slots = [(i, each) for i in range(7) for each in COMBINATIONS]
        gram = mpmath.zeros(21)
        for (row, (i, left)), (column, (j, right)) in product(enumerate(slots), repeat=2):
            gap = mpmath.matrix(points[i]) - mpmath.matrix(points[j])
            for a, b in product(left, right):
                if a.field == b.field:
                    factor = mpmath.mpf(UNLIKE[a.field].amplitude) ** 2
                    factor *= coefficients[i, a.coefficient]
                    factor *= coefficients[j, b.coefficient]
                    gram[row, column] += factor * exact(a.field, a.functional, b.functional)(*gap)
        precision = np.array(mpmath.lu_solve(gram, [0] * 20 + [1]).tolist(), float)[:, 0]
    np.testing.assert_allclose(found.rows.entries, precision / precision[-1], rtol=1e-6)
    assert found.variance[0] == pytest.approx(1 / precision[-1], rel=1e-7, abs=0)


def test_shortening_keeps_the_balance_between_unlike_fields():
    """Δu varies like h^2.5 and ∂p/∂y like h^1.5, so these coefficients keep the terms' shares."""
    a, b = scattered(20, seed=1).T
    wide, narrow = (
        joint_regression(scattered(20) * h, a / h, 10 * b * h)[0] for h in (2.0**-6, 2.0**-22)
    )
    assert narrow.variance[0] == pytest.approx(wide.variance[0] * 2.0 ** (-16 * 5), rel=0.03, abs=0)


def test_shortened_lengthscale_keeps_the_scaling_law():
    """Far below the lengthscale, weights ignore the spacing and variances go like h^(2 nu)."""
    kernel, points = Kernel("matern", (1.0, 1.0), 3.5), scattered(20)
    wide, narrow = (last_regression(kernel, (VALUE,), points * h) for h in (2.0**-9, 2.0**-25))
    np.testing.assert_allclose(narrow.rows.entries, wide.rows.entries, atol=0.03)
    assert narrow.variance[0] == pytest.approx(wide.variance[0] * 2.0 ** (-16 * 7), rel=0.03, abs=0)
    assert abs(math.fsum(narrow.rows.entries)) < 4e-16


def test_nugget_is_relative_to_each_functional():
    kernel, functionals, points = (
        Kernel("matern", (0.2, 0.2), 3.5, 3.0, 1e-3),
        (VALUE, LAPLACIAN),
        scattered(9),
    )
    index = np.arange(18).reshape(9, 2)
    gram = gram_matrix(kernel, functionals, points, index, points, index)
    column = np.linalg.solve(gram + 1e-3 * np.diag(np.diag(gram)), np.eye(18)[-1])
    found = last_regression(kernel, functionals, points)
    np.testing.assert_allclose(found.rows.entries / found.variance, column, rtol=1e-9)


def test_a_probe_on_a_point_repeats_it():
    points = scattered(15)
    found = last_regression(
        Kernel("matern", (2.0, 2.0), 5.5), (VALUE,), np.vstack([points, points[4]]), probe=True
    )
    np.testing.assert_allclose(-found.rows.entries, np.eye(15)[4], atol=1e-10)


def test_coincident_points_are_an_error():
    with pytest.raises(ConvergenceError, match="coincide"):
        last_regression(Kernel("matern", (1.0, 1.0), 2.5), (VALUE,), scattered(5)[[0, 1, 2, 1, 4]])
