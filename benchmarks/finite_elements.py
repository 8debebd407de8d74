"""The baseline: the series problem by DOLFINx, with Newton's method.

As a script, `finite_elements.py DEGREE CELLS SOLVER` prints one solve's figures as JSON.
"""

import json
import sys
import time

import numpy as np
import ufl
from common import PROBES, rms, series
from dolfinx import fem, geometry, mesh
from dolfinx.fem import petsc
from mpi4py import MPI
from petsc4py import PETSc

SOLVERS = ("cholmod", "hypre")


def _source(domain):
    x, y = ufl.SpatialCoordinate(domain)
    a, b = abs(x - y), x + y
    truth = np.pi**6 * (
        (b**2 - a**2) / 360 - (b**4 - a**4) / 288 + (b**5 - a**5) / 480 - (b**6 - a**6) / 2880
    )
    return np.pi**6 * ((b**2 - a**2) / 12 - (b**3 - a**3) / 12 + (b**4 - a**4) / 48) + truth**3


def _linear_solver(matrix, name):
    ksp = PETSc.KSP().create(matrix.comm)
    ksp.setOperators(matrix)
    ksp.setType("cg")
    ksp.setTolerances(rtol=1e-5)
    if name == "cholmod":
        ksp.getPC().setType("cholesky")
        ksp.getPC().setFactorSolverType("cholmod")
    else:
        ksp.getPC().setType("hypre")
    return ksp


def solve(degree, cells, solver):
    """Return seconds, RMS error and unknowns. The time runs from the mesh to the solution.

    Compiling the forms is left out. The first preconditioner serves every step, as in gpmpi.
    """
    domain = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    began = time.perf_counter()
    space = fem.functionspace(domain, ("Lagrange", degree))
    domain.topology.create_connectivity(1, 2)
    edge = fem.locate_dofs_topological(space, 1, mesh.exterior_facet_indices(domain.topology))
    zero = [fem.dirichletbc(0.0, edge, space)]
    u, v, step = fem.Function(space), ufl.TestFunction(space), fem.Function(space)
    paused = time.perf_counter()
    dx = ufl.dx(metadata={"quadrature_degree": 2 * degree})
    form = (ufl.dot(ufl.grad(u), ufl.grad(v)) + (u**3 - _source(domain)) * v) * dx
    residual, jacobian = fem.form(form), fem.form(ufl.derivative(form, u))
    began += time.perf_counter() - paused
    matrix = petsc.create_matrix(jacobian)
    ksp = _linear_solver(matrix, solver)
    for _ in range(20):
        matrix.zeroEntries()
        petsc.assemble_matrix(matrix, jacobian, bcs=zero).assemble()
        right = petsc.assemble_vector(residual)
        petsc.set_bc(right, zero)
        ksp.solve(right, step.x.petsc_vec)
        ksp.getPC().setReusePreconditioner(True)
        u.x.array[:] -= step.x.array
        if rms(step.x.array) < 1e-5:  # The next would be below 1e-10.
            break
    seconds = time.perf_counter() - began
    points = np.column_stack([PROBES, np.zeros(len(PROBES))])
    near = geometry.compute_collisions_points(geometry.bb_tree(domain, 2), points)
    found = geometry.compute_colliding_cells(domain, near, points)
    error = rms(u.eval(points, found.array[found.offsets[:-1]])[:, 0] - series(PROBES))
    ksp.destroy()
    matrix.destroy()
    return {"seconds": seconds, "error": error, "unknowns": len(u.x.array), "solver": solver}


if __name__ == "__main__":
    solve(int(sys.argv[1]), 4, sys.argv[3])
    print(json.dumps(solve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])))
