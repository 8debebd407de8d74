"""Second-order finite differences on the unit square, as a baseline and as a source of data."""

import numpy as np
from scipy.interpolate import RectBivariateSpline
from scipy.sparse import diags_array, eye_array, kron
from scipy.sparse.linalg import spsolve


def elliptic(side, source, conductivity=lambda x, y: 1 + 0 * x, cubic=0.0):
    """Solve -div(k grad u) + c u^3 = f with u = 0 on the boundary.

    Return the grid's line, and u on the whole grid.
    """
    line = np.linspace(0, 1, side)
    inner, middle = line[1:-1], (line[1:] + line[:-1]) / 2
    step = diags_array([1.0, -1.0], offsets=[0, -1], shape=(side - 1, side - 2)) * (side - 1)
    matrix = sum(
        slope.T @ diags_array(conductivity(*np.meshgrid(*at, indexing="ij")).ravel()) @ slope
        for slope, at in (
            (kron(step, eye_array(side - 2)), (middle, inner)),
            (kron(eye_array(side - 2), step), (inner, middle)),
        )
    )
    f = source(*np.meshgrid(inner, inner, indexing="ij")).ravel()
    u = np.zeros(len(f))
    for _ in range(8 if cubic else 1):
        u = spsolve((matrix + diags_array(3 * cubic * u**2)).tocsc(), f + 2 * cubic * u**3)
    return line, np.pad(u.reshape(side - 2, -1), 1)


def permeability(x, y):
    """That of the Darcy experiment of Chen, Hosseini, Owhadi and Stuart (2021)."""
    return 2 * np.cosh(np.sin(2 * np.pi * x) + np.sin(2 * np.pi * y))


def darcy_problem(folder, observations, noise):
    """Write that experiment's problem file, and return its path.

    Its noisy heads are extrapolated from two grids.
    """
    random = np.random.default_rng(0)
    at = random.random((observations, 2))
    grids = (elliptic(side, lambda x, y: 1 + 0 * x, permeability) for side in (129, 257))
    coarse, fine = (RectBivariateSpline(line, line, u, kx=5, ky=5).ev(*at.T) for line, u in grids)
    heads = (4 * fine - coarse) / 3 + random.normal(0, noise, observations)
    np.savetxt(
        folder / "heads.csv",
        np.column_stack([at, heads]),
        delimiter=",",
        header="x,y,head",
        comments="",
    )
    (folder / "darcy.toml").write_text(f"""
unknowns = ["u", "a"]
equations = ["-div(exp(a)*grad(u)) = 1"]
domain.box = {{ x = [0, 1], y = [0, 1] }}
boundary.default = "u = 0"
exact.a = "log(2*cosh(sin(2*pi*x) + sin(2*pi*y)))"
observations = [{{ file = "heads.csv", column = "head", of = "u", noise = {noise} }}]
""")
    return folder / "darcy.toml"
