"""PETSc solvers for  minimise |J w + r|, from the cheapest to the sturdiest. All is collective.

H = JᵀJ is conditioned like h⁻⁴, so it serves only to precondition: CG applies J and Jᵀ in turn.
"""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.linear.hierarchy import Unknowns
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.multigrid import Cycle
from gpmpi.linear.normal import normal_rows
from gpmpi.linear.stopping import StoppingTest, Tolerances, has_converged
from gpmpi.parallel import mumps
from gpmpi.parallel.collective import Comm, anywhere, rms
from gpmpi.parallel.matrices import Mat, PETSc, choose_cholesky, from_rows, matrix, temporary
from gpmpi.parallel.petsc import is_out_of_memory

_prefixes = (f"gpmpi{number}_" for number in itertools.count())
_DETERMINANT = {mumps.DETERMINANT: 1}
_DIVERGENCE = 1e8  # The growth of the residual at which a solve is given up.
# The augmented system's zero block makes MUMPS put off pivots, which needs room. Ordering 7 is MUMPS's own choice.
_INDEFINITE = {mumps.ORDERING: 7, mumps.WORKSPACE: 2000}
# A weighted matching orders for 2 by 2 pivots, so that few are put off. MUMPS has none for a distributed matrix.
_PAIRED_PIVOTS = {mumps.MATCHING: 5, mumps.SYMMETRIC_ORDERING: 2}
_SINGULAR = "the normal equations are singular in float64"


class Stalled(Exception):
    """This solver cannot do it; another may."""


class Krylov(ABC):
    """A KSP that takes the user's ``options``. ``patience`` is the iterations that one solve may take."""

    name, patience = "", 0

    def __init__(self, comm: Comm, options: str, determinant: bool = False) -> None:
        self._comm, self._options, self._determinant = comm, options, determinant
        self._ksp = PETSc.KSP().create(comm)
        self._ksp.setOptionsPrefix(next(_prefixes))
        self._overruled = False

    @contextmanager
    def _blaming_options(self) -> Iterator[None]:
        try:
            yield
        except PETSc.Error as error:
            if not self._options or is_out_of_memory(error):
                raise
            cause = str(error).strip().splitlines()[-1].removeprefix(f"[{self._comm.rank}] ")
            raise InputError(
                f"PETSc refused solver.petsc = {self._options!r}: {cause}. Correct it."
            ) from None

    def _set_up(self) -> None:
        database = PETSc.Options()
        database.prefixPush(self._ksp.getOptionsPrefix())
        with self._blaming_options():
            try:
                database.insertString(self._options)
            finally:
                database.prefixPop()
            self._ksp.setTolerances(rtol=0.0, atol=0.0, divtol=_DIVERGENCE, max_it=self.patience)
            self._ksp.setFromOptions()
            self._asked = Tolerances(*self._ksp.getTolerances()[:2])
            mumps.set_up(self._ksp.getPC())
            self._ksp.setUp()

    def _run(self, right: Floats, floor: float, reduction: float) -> tuple[Floats, int]:
        with temporary(*self._ksp.getOperators()[0].createVecs()) as (x, b):
            b.array[:] = right
            needed = Tolerances(reduction, floor * math.sqrt(x.getSize()))
            self._ksp.setTolerances(needed.relative, needed.absolute)
            test = StoppingTest(needed, self._asked)
            if self._options:
                self._ksp.setConvergenceTest(test)
            with self._blaming_options():
                self._ksp.solve(b, x)
            self._overruled = test.overruled
            if not has_converged(self._ksp, b, x, needed, self._asked):
                raise Stalled(
                    f"{self.name} stalled after {self._ksp.getIterationNumber()} iterations"
                )
            return x.array.copy(), self._ksp.getIterationNumber()

    def notes(self) -> list[str]:
        """Return a remark on each of the user's options that the last solve did not follow."""
        names = [word for word in self._options.split() if re.match("-[a-z]", word)]
        unused = [
            name
            for name in names
            if not PETSc.Options().used(self._ksp.getOptionsPrefix() + name[1:])
        ]
        notes = [
            f"{name} in solver.petsc means nothing to {self.name}; check its spelling"
            for name in unused
        ]
        if self._overruled:
            notes.append(
                "the tolerances in solver.petsc are looser than some linear solves need; those went further"
            )
        return notes

    def log_determinant(self) -> float:
        """Return log det H, from a factor that was built with ``determinant``."""
        with temporary(self._ksp.getPC().getFactorMatrix()) as factor:
            return math.log(abs(factor.getMumpsRinfog(12))) + factor.getMumpsInfog(34) * math.log(2)

    @abstractmethod
    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        """Build the preconditioner."""

    @abstractmethod
    def solve(self, residual: Floats, accuracy: float, reduction: float) -> tuple[Floats, int]:
        """Return w and the iterations, once its RMS error is ``accuracy`` or has fallen by ``reduction``."""

    def close(self) -> None:
        database = PETSc.Options(self._ksp.getOptionsPrefix())
        for key in database.getAll():
            database.delValue(key)
        self._ksp.destroy()


class NormalEquations(Krylov):
    """CG on JᵀJ. J can be changed while the preconditioner stays."""

    _MARGIN = 10.0  # By how much the preconditioned residual may understate the error.

    def __init__(self, comm: Comm, options: str, determinant: bool = False) -> None:
        super().__init__(comm, options, determinant)
        self._ksp.setType("cg")
        self._normal: Mat = None

    def use(self, jacobian: Jacobian) -> None:
        self._jacobian = jacobian
        with temporary(jacobian.operator()) as operator:
            self._ksp.setOperators(operator, self._normal or operator)

    def solve(self, residual: Floats, accuracy: float, reduction: float) -> tuple[Floats, int]:
        self._ksp.getPC().setReusePreconditioner(True)
        return self._run(-self._jacobian.transposed(residual), accuracy / self._MARGIN, reduction)

    def close(self) -> None:
        super().close()
        if self._normal:
            self._normal.destroy()


class Cholesky(NormalEquations):
    name, patience = "CG with a Cholesky factor", 20

    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        self._normal = from_rows(self._comm, normal_rows(jacobian).summed(), jacobian.ghosts.size)
        self._normal.setOption(PETSc.Mat.Option.SPD, True)
        self.use(jacobian)
        pc = self._ksp.getPC()
        if self._determinant:
            mumps.with_mumps(pc, _DETERMINANT)
        else:
            choose_cholesky(pc, self._normal, unknowns.cloud.points.shape[1])
        self._set_up()
        if anywhere(self._comm, pc.getFailedReason() != 0) or (
            pc.getType() in ("cholesky", "python") and not self._sound(pc)
        ):
            raise Stalled(_SINGULAR)

    def _sound(self, pc: Any) -> bool:
        """Check the factor on its smoothest mode. Rounding in H spoils that first, and CG would not notice."""
        with temporary(*self._normal.createVecs()) as (x, b):
            b.set(1.0)
            pc.apply(b, x)
            mode = x.array.copy()
            b.array[:] = self._jacobian.normal(mode)
            pc.apply(b, x)
            return rms(self._comm, x.array - mode) <= 0.3 * rms(self._comm, mode)


class Multigrid(NormalEquations):
    name, patience = "CG with multigrid", 200

    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        try:
            cycle = Cycle(unknowns, jacobian)
        except np.linalg.LinAlgError:
            raise Stalled(_SINGULAR) from None
        self.use(jacobian)
        self._ksp.getPC().setType("python")
        self._ksp.getPC().setPythonContext(cycle)
        self._set_up()


class Augmented(Krylov):
    """GMRES with an LDLᵀ factor on [αI J; Jᵀ 0], J's columns scaled to unit norm: conditioned like J, not H."""

    name, patience = "GMRES on the augmented system", 30
    _ALPHA = 1e-7

    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        with temporary(from_rows(self._comm, jacobian.right, jacobian.ghosts.size)) as basis:
            scaled = jacobian.left.mat.matMult(basis)
        with temporary(scaled, scaled.transpose(PETSc.Mat()), *scaled.createVecs()) as made:
            _, transposed, lengths, rows = made
            starts, _, entries = transposed.getValuesCSR()
            self._scale = lengths.array[:] = (
                np.add.reduceat(np.append(entries, 0.0) ** 2, starts)[:-1] ** -0.5
            )
            scaled.diagonalScale(R=lengths)
            transposed.diagonalScale(L=lengths)
            with (
                temporary(self._diagonal(rows, self._ALPHA), self._diagonal(lengths, 0.0)) as (
                    top,
                    bottom,
                ),
                temporary(
                    PETSc.Mat().createNest([[top, scaled], [transposed, bottom]], comm=self._comm)
                ) as nest,
                temporary(nest.convert("aij", PETSc.Mat())) as system,
            ):
                system.setOption(PETSc.Mat.Option.SYMMETRIC, True)
                self._ksp.setOperators(system)
        self._ksp.setType("gmres")
        controls = dict(_INDEFINITE)
        if self._comm.size == 1:
            controls |= _PAIRED_PIVOTS
        if self._determinant:
            controls |= _DETERMINANT
        mumps.with_mumps(self._ksp.getPC(), controls)
        self._set_up()

    def log_determinant(self) -> float:
        rows = self._ksp.getOperators()[0].getLocalSize()[0] - len(self._scale)
        own = (rows - len(self._scale)) * math.log(self._ALPHA) + 2 * np.log(self._scale).sum()
        return super().log_determinant() - self._comm.allreduce(own)

    def _diagonal(self, like: Any, value: float) -> Mat:
        first, last = like.getOwnershipRange()
        size = last - first
        return matrix(
            self._comm, np.arange(size + 1), np.arange(first, last), np.full(size, value), size
        )

    def solve(self, residual: Floats, accuracy: float, reduction: float) -> tuple[Floats, int]:
        right = np.concatenate([-residual, np.zeros(len(self._scale))])
        both, iterations = self._run(
            right, 0.0, min(reduction, 1e-6)
        )  # Its residual says little of w alone.
        return both[len(residual) :] * self._scale, iterations
