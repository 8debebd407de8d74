"""Ordering, pattern and factor of 100,000 values beside GPBoost's Vecchia likelihood, on one core.

./run bench python benchmarks/factor.py
"""

import time

import gpboost
import numpy as np
from common import record

import gpmpi

COUNT, NEIGHBOURS, LENGTHSCALE, NUGGET = 100_000, 30, 0.1, 1e-4


def ours(points, values):
    factor = gpmpi.SparseFactor(
        points, nu=2.5, lengthscale=LENGTHSCALE, nugget=NUGGET, neighbours=NEIGHBOURS
    )
    return (
        np.square(factor.whiten(values)).sum()
        + factor.log_determinant
        + len(values) * np.log(2 * np.pi)
    ) / 2


def theirs(points, values):
    model = gpboost.GPModel(
        gp_coords=points,
        cov_function="matern",
        cov_fct_shape=2.5,
        gp_approx="vecchia",
        num_neighbors=NEIGHBOURS,
        num_parallel_threads=1,
    )
    return model.neg_log_likelihood(np.array([NUGGET, 1.0, LENGTHSCALE]), values)


def main():
    random = np.random.default_rng(0)
    points = random.random((COUNT, 2))
    values = np.sin(9 * points).prod(axis=1) + random.normal(0, NUGGET**0.5, COUNT)
    figures = {}
    for name, likelihood in (("gpmpi", ours), ("GPBoost", theirs)):
        likelihood(points[:500], values[:500])
        began = time.perf_counter()
        value = likelihood(points, values)
        figures[name] = time.perf_counter() - began
        print(f"{name:8} {figures[name]:.2f} s, negative log-likelihood {value:,.0f}")
    print(f"gpmpi is {figures['GPBoost'] / figures['gpmpi']:.1f} times as fast")
    record("factor", figures)


if __name__ == "__main__":
    main()
