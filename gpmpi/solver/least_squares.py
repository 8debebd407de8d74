"""Minimising |J w + r| with PETSc, and changing to a sturdier solver when one stalls. All is collective.

H = JᵀJ is conditioned like h⁻⁴, so it serves only to precondition: CG applies J and Jᵀ in turn.
"""

import itertools
import math
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.parallel.collective import rms
from gpmpi.parallel.matrices import Mat, PETSc, apply, matrix, temporary
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import Elimination
from gpmpi.solver.plan import Plan

_prefixes = (f"gpmpi{number}_" for number in itertools.count())


class Stalled(Exception):
    """This solver cannot do it; another may."""


class _Solver:
    """A KSP that takes the user's options. ``patience`` is the iterations that a solve may take."""

    name, patience = "", 0

    def __init__(self, comm: Any, options: str) -> None:
        self.ksp = PETSc.KSP().create(comm)
        self.owned = [self.ksp]
        self._comm, self._options = comm, options
        self.ksp.setOptionsPrefix(next(_prefixes))

    def _factorise(self, kind: str) -> None:
        pc = self.ksp.getPC()
        pc.setType(kind)
        serial = self._comm.size == 1 and kind == "cholesky" and PETSc.Sys.hasExternalPackage("suitesparse")
        pc.setFactorSolverType("cholmod" if serial else "mumps")

    def _set_up(self, defaults: str = "") -> None:
        database, prefix = PETSc.Options(), self.ksp.getOptionsPrefix()
        try:
            database.prefixPush(prefix)
            database.insertString(f"{defaults} {self._options}")
            database.prefixPop()
            self.ksp.setFromOptions()
            self.ksp.setUp()
        except PETSc.Error as error:
            if not self._options:
                raise
            cause = str(error).strip().splitlines()[-1].removeprefix(f"[{self._comm.rank}] ")
            raise InputError(f"PETSc refused solver.petsc = {self._options!r}: {cause}. Correct it.") from None

    def _run(self, right: Floats, floor: float, reduction: float) -> tuple[Floats, int]:
        with temporary(*self.ksp.getOperators()[1].createVecs()) as (x, b):
            b.array[:] = right
            self.ksp.setTolerances(reduction, floor * math.sqrt(x.getSize()), 1e8, self.patience)
            self.ksp.solve(b, x)
            if self.ksp.getConvergedReason() < 0:
                raise Stalled(f"{self.name} stalled after {self.ksp.getIterationNumber()} iterations")
            return x.array.copy(), self.ksp.getIterationNumber()

    def close(self) -> None:
        database = PETSc.Options(self.ksp.getOptionsPrefix())
        for key in database.getAll():
            database.delValue(key)
        for each in self.owned:
            each.destroy()


class NormalEquations(_Solver):
    """CG on JᵀJ, preconditioned from the H of the J that it was made with."""

    margin = 1.0  # By how much the preconditioned residual may understate the error.

    def __init__(self, comm: Any, options: str, jacobian: Mat) -> None:
        super().__init__(comm, options)
        self.ksp.setType("cg")
        self.owned.append(normal := self._product(jacobian))
        normal.setOption(PETSc.Mat.Option.SPD, True)
        self._normal = normal
        self.use(jacobian)

    def _product(self, jacobian: Mat) -> Mat:
        return jacobian.transposeMatMult(jacobian)

    def use(self, jacobian: Mat) -> None:
        self._jacobian = jacobian
        with temporary(PETSc.Mat().createNormal(jacobian)) as operator:
            self.ksp.setOperators(operator, self._normal)

    def solve(self, residual: Floats, accuracy: float) -> tuple[Floats, int]:
        self.ksp.getPC().setReusePreconditioner(True)
        return self._run(-apply(self._jacobian, residual, transpose=True), accuracy / self.margin, 1e-6)


class Cholesky(NormalEquations):
    name, patience, margin = "CG with a Cholesky factor", 25, 10.0

    def __init__(self, comm: Any, options: str, jacobian: Mat) -> None:
        super().__init__(comm, options, jacobian)
        self._factorise("cholesky")
        self._set_up()

    def verify(self) -> None:
        """Check the factor on its smoothest mode. Rounding in H spoils that first, and CG would not notice."""
        pc = self.ksp.getPC()
        if not self._comm.allreduce(int(pc.getFailedReason() != 0)):
            with temporary(*self._normal.createVecs()) as (x, b):
                b.set(1.0)
                pc.apply(b, x)
                mode = x.array.copy()
                b.array[:] = apply(self._jacobian, apply(self._jacobian, mode), transpose=True)
                pc.apply(b, x)
                if rms(self._comm, x.array - mode) <= 0.3 * rms(self._comm, mode):
                    return
        raise Stalled("the normal equations are singular in float64")


class Augmented(_Solver):
    """GMRES with an LU factor on [αI J; Jᵀ 0], J's columns scaled to unit norm: conditioned like J, not H."""

    name, patience = "the augmented system", 30
    _ALPHA = 1e-9

    def __init__(self, comm: Any, options: str, jacobian: Mat) -> None:
        super().__init__(comm, options)
        self._rows = jacobian.getLocalSize()[0]
        with temporary(jacobian.copy(), jacobian.transpose(PETSc.Mat()), *jacobian.createVecs()) as (
            scaled,
            transposed,
            lengths,
            diagonal,
        ):
            starts, _, entries = transposed.getValuesCSR()
            self._scale = np.add.reduceat(np.append(entries, 0.0) ** 2, starts)[:-1] ** -0.5
            lengths.array[:] = self._scale
            scaled.diagonalScale(R=lengths)
            transposed.diagonalScale(L=lengths)
            with temporary(self._diagonal(diagonal, self._ALPHA), self._diagonal(lengths, 0.0)) as (top, bottom):
                with temporary(PETSc.Mat().createNest([[top, scaled], [transposed, bottom]], comm=comm)) as nest:
                    self.owned.append(system := nest.convert("aij", PETSc.Mat()))
        self.ksp.setOperators(system)
        self.ksp.setType("gmres")
        self._factorise("lu")
        self._set_up("-mat_mumps_icntl_14 200")

    def _diagonal(self, like: Any, value: float) -> Mat:
        first, last = like.getOwnershipRange()
        rows = np.arange(last - first + 1), np.arange(first, last), np.full(last - first, value)
        return matrix(self._comm, *rows, last - first)

    def solve(self, residual: Floats, accuracy: float) -> tuple[Floats, int]:
        both, iterations = self._run(np.concatenate([-residual, np.zeros(len(self._scale))]), 0.0, 1e-6)
        return both[self._rows :] * self._scale, iterations


class LeastSquares:
    """Solves with the cheapest solver that works, keeping a preconditioner across changes of J while it does."""

    def __init__(self, level: Collocation, plan: Plan, progress: Progress) -> None:
        self._level, self._plan, self._progress = level, plan, progress
        self.kind = plan.linear_for(level.cloud.count)
        self._solver: NormalEquations | Augmented | None = None
        self._jacobian: Mat = None
        self._stale = False

    def set_matrix(self, jacobian: Mat, reduced: Elimination | None) -> None:
        """Take ownership of a new J. ``reduced`` is given if its columns stand for other entries of z."""
        old, self._jacobian = self._jacobian, jacobian
        if reduced is None and isinstance(self._solver, NormalEquations):
            self._solver.use(jacobian)
            self._stale = True
        else:
            self._discard()
        self._reduced = reduced or self._reduced
        if old is not None:
            old.destroy()

    def _discard(self) -> None:
        if self._solver is not None:
            self._solver.close()
        self._solver, self._stale = None, False

    def _build(self) -> NormalEquations | Augmented:
        arguments = self._level.comm, self._plan.settings.petsc, self._jacobian
        if self.kind == "multigrid":
            from gpmpi.solver.multigrid import Multigrid

            self._solver = Multigrid(*arguments, self._level, self._reduced, self._plan)
        elif self.kind == "augmented":
            self._solver = Augmented(*arguments)
        else:
            self._solver = Cholesky(*arguments)
            self._solver.verify()
        return self._solver

    def _fall_back(self, reason: Stalled) -> None:
        count = self._level.cloud.count
        sturdier = {"multigrid": "direct", "direct": "augmented"}.get(self.kind)
        if self.kind == "multigrid" and self._plan.settings.linear == "multigrid":
            remedy = 'Set solver.linear = "auto" or "direct".'
        elif sturdier is None:
            remedy = "The problem may have no solution or many; check its boundary conditions."
        elif not self._plan.fits(count, sturdier):
            remedy = "A direct solver would not fit in memory: use fewer points or more nodes."
        else:
            self._progress.say(f"  {reason}; changing to the {sturdier} solver")
            self.kind = sturdier
            return
        raise ConvergenceError(f"The linear solve on {count:,} points did not converge: {reason}. {remedy}")

    def solve(self, residual: Floats, accuracy: float) -> Floats:
        """Return the w that minimises |J w + residual|, to an RMS ``accuracy`` or to six digits."""
        while True:
            try:
                with self._progress.phase("preconditioner"):
                    solver = self._solver or self._build()
                with self._progress.phase("krylov"):
                    free, iterations = solver.solve(residual, accuracy)
            except Stalled as reason:
                if not self._stale:
                    self._fall_back(reason)
                self._discard()
                continue
            self._progress.krylov_iterations.append(iterations)
            return free

    def close(self) -> None:
        self._discard()
        if self._jacobian is not None:
            self._jacobian.destroy()
