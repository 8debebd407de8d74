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

from gpmpi.arrays import Floats, SparseRows
from gpmpi.errors import InputError
from gpmpi.linear.hierarchy import Unknowns
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.multigrid import Cycle
from gpmpi.linear.normal import normal_rows
from gpmpi.linear.stopping import StoppingTest, Tolerances, has_converged
from gpmpi.parallel import cholesky, mumps
from gpmpi.parallel.collective import Comm, anywhere, rms
from gpmpi.parallel.matrices import Mat, PETSc, from_rows, matrix, refill, temporary
from gpmpi.parallel.petsc import is_out_of_memory

_prefixes = (f"gpmpi{number}_" for number in itertools.count())
_DIVERGENCE = 1e8  # The growth of the residual at which a solve is given up.
_UNDERSTATEMENT = 10.0  # By how much the preconditioned residual may understate the error.
_SOUND = 0.3  # The error of a factor on its smoothest mode, below which CG recovers quickly.
_SINGULAR = "the normal equations are singular in float64"

_DETERMINANT = {mumps.DETERMINANT: 1}
_MANTISSA = 12  # Of the determinant, in MUMPS's RINFOG,
_EXPONENT = 34  # and in its INFOG.
# The augmented system's zero block makes MUMPS put off pivots, which needs room. Ordering 7 is
# MUMPS's own choice.
_INDEFINITE = {mumps.ORDERING: 7, mumps.WORKSPACE: 2000}
# A weighted matching orders for 2 by 2 pivots, so that few are put off. MUMPS has none for a
# distributed matrix.
_PAIRED_PIVOTS = {mumps.MATCHING: 5, mumps.SYMMETRIC_ORDERING: 2}
_ALPHA = 1e-7  # The best is J's least singular value, which is below √eps wherever H is singular.
_AUGMENTED_REDUCTION = 1e-6  # The least that is asked, since its residual says little of w alone.


class Stalled(Exception):
    """This solver cannot do it; another may."""


class Krylov(ABC):
    """A KSP that takes the user's ``options``. One solve may take ``patience`` iterations."""

    name: str
    patience: int

    def __init__(self, comm: Comm, options: str, determinant: bool = False) -> None:
        self._comm = comm
        self._options = options
        self._determinant = determinant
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
            cholesky.set_up(self._ksp.getPC())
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
            iterations = self._ksp.getIterationNumber()
            if not has_converged(self._ksp, b, x, needed, self._asked):
                raise Stalled(f"{self.name} stalled after {iterations} iterations")
            return x.array.copy(), iterations

    def notes(self) -> list[str]:
        """Return a remark on each of the user's options that the last solve did not follow."""
        if not self._options:
            return []
        notes = [
            f"{word} in solver.petsc means nothing to {self.name}; check its spelling"
            for word in self._options.split()
            if re.match("-[a-z]", word)
            and not PETSc.Options().used(self._ksp.getOptionsPrefix() + word[1:])
        ]
        if self._overruled:
            notes.append(
                "the tolerances in solver.petsc are looser than some linear solves need; those "
                "went further"
            )
        return notes

    def log_determinant(self) -> float:
        """Return log det H, from a factor that was built with ``determinant``."""
        with temporary(self._ksp.getPC().getFactorMatrix()) as factor:
            mantissa = factor.getMumpsRinfog(_MANTISSA)
            return math.log(abs(mantissa)) + factor.getMumpsInfog(_EXPONENT) * math.log(2)

    @abstractmethod
    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        """Build the preconditioner. Raises Stalled if it would be of no use."""

    @abstractmethod
    def solve(
        self, residual: Floats, accuracy: float, reduction: float, pull: Floats | None
    ) -> tuple[Floats, int]:
        """Do as ``LeastSquares.solve`` does, or raise Stalled."""

    def all_at_once(self, pulls: Floats) -> Floats | None:
        """Return roughly H⁻¹ times each row, if that is much quicker than one after another."""
        return None

    def renewed(self) -> bool:
        """Fit the preconditioner to new entries of J, if that is quicker than a new solver."""
        return False

    def close(self) -> None:
        database = PETSc.Options(self._ksp.getOptionsPrefix())
        for key in database.getAll():
            database.delValue(key)
        self._ksp.destroy()


class NormalEquations(Krylov):
    """CG on JᵀJ. J can be changed while the preconditioner stays."""

    def __init__(self, comm: Comm, options: str, determinant: bool = False) -> None:
        super().__init__(comm, options, determinant)
        self._ksp.setType("cg")
        self._normal: Mat = None

    def use(self, jacobian: Jacobian) -> None:
        self._jacobian = jacobian
        with temporary(jacobian.operator()) as operator:
            self._ksp.setOperators(operator, self._normal or operator)

    def _right(self, residual: Floats, pull: Floats | None) -> Floats:
        right = -self._jacobian.transposed(residual)
        return right if pull is None else right + pull

    def solve(
        self, residual: Floats, accuracy: float, reduction: float, pull: Floats | None
    ) -> tuple[Floats, int]:
        self._ksp.getPC().setReusePreconditioner(True)
        return self._run(self._right(residual, pull), accuracy / _UNDERSTATEMENT, reduction)

    def close(self) -> None:
        super().close()
        if self._normal:
            self._normal.destroy()


class Cholesky(NormalEquations):
    name = "CG with a Cholesky factor"
    patience = 20
    missed = math.inf  # What one use of the factor leaves of an error, as a share.
    _held: tuple[Any, ...] = ()  # The preconditioner, and two vectors for it.

    def use(self, jacobian: Jacobian) -> None:
        super().use(jacobian)
        self.missed = math.inf

    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        self._normal = from_rows(self._comm, normal_rows(jacobian).summed(), jacobian.ghosts.size)
        self._normal.setOption(PETSc.Mat.Option.SPD, True)
        self.use(jacobian)
        pc = self._ksp.getPC()
        if self._determinant:
            mumps.with_mumps(pc, _DETERMINANT)
        else:
            cholesky.choose_cholesky(pc, self._normal, unknowns.dimension)
        self._set_up()
        self._held = (pc, *self._normal.createVecs())
        self._check()

    def renewed(self) -> bool:
        """The ordering and the symbolic factorisation are kept."""
        refill(self._normal, normal_rows(self._jacobian).summed())
        pc = self._held[0]
        pc.setReusePreconditioner(False)
        cholesky.set_up(pc)
        self._check()
        return True

    def _applied(self, right: Floats) -> Floats:
        pc, x, b = self._held
        b.array_w[:] = right
        pc.apply(b, x)
        return x.array_r.copy()

    def _check(self) -> None:
        """Try the factor on its smoothest mode. Rounding spoils that first, unseen by CG."""
        pc = self._held[0]
        if anywhere(self._comm, pc.getFailedReason() != 0):
            raise Stalled(_SINGULAR)
        if pc.getType() not in ("cholesky", "python"):  # The user has chosen another.
            return
        mode = self._applied(np.ones(self._jacobian.ghosts.size))
        again = self._applied(self._jacobian.normal(mode))
        missed = rms(self._comm, again - mode) / (rms(self._comm, mode) or 1.0)
        if not missed <= _SOUND:
            raise Stalled(_SINGULAR)
        self.missed = math.inf if self._options else missed

    def solve(
        self, residual: Floats, accuracy: float, reduction: float, pull: Floats | None
    ) -> tuple[Floats, int]:
        """A fresh factor may be so good that CG would only confirm its answer."""
        if _UNDERSTATEMENT * self.missed > reduction:
            return super().solve(residual, accuracy, reduction, pull)
        return self._applied(self._right(residual, pull)), 1

    def close(self) -> None:
        super().close()
        for each in self._held:
            each.destroy()

    def all_at_once(self, pulls: Floats) -> Floats | None:
        pc = self._ksp.getPC()
        if pc.getType() != "cholesky":
            return None
        sizes = ((pulls.shape[1], PETSc.DETERMINE), (PETSc.DECIDE, len(pulls)))
        dense = [PETSc.Mat().createDense(sizes, comm=self._comm) for _ in range(2)]
        with temporary(pc.getFactorMatrix(), *dense) as (factor, right, found):
            for matrix in dense:
                matrix.setUp()
                matrix.assemble()
            right.getDenseArray()[:] = pulls.T
            factor.matSolve(right, found)
            return found.getDenseArray().T.copy()


class Multigrid(NormalEquations):
    name = "CG with multigrid"
    patience = 200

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
    """GMRES with an LDLᵀ factor on [αI J; Jᵀ 0], which is conditioned like J and not like H.

    J's columns are scaled to unit norm.
    """

    name = "GMRES on the augmented system"
    patience = 30

    def prepare(self, jacobian: Jacobian, unknowns: Unknowns) -> None:
        with temporary(from_rows(self._comm, jacobian.right, jacobian.ghosts.size)) as basis:
            scaled = jacobian.left.mat.matMult(basis)
        with temporary(scaled, scaled.transpose(PETSc.Mat()), *scaled.createVecs()) as made:
            _, transposed, by_column, by_row = made
            starts, _, entries = transposed.getValuesCSR()
            self._scale = np.add.reduceat(np.append(entries, 0.0) ** 2, starts)[:-1] ** -0.5
            by_column.array[:] = self._scale
            scaled.diagonalScale(R=by_column)
            transposed.diagonalScale(L=by_column)
            top = self._diagonal(by_row, _ALPHA)
            bottom = self._diagonal(by_column, 0.0)
            nest = PETSc.Mat().createNest([[top, scaled], [transposed, bottom]], comm=self._comm)
            with (
                temporary(top, bottom, nest),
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
        columns = len(self._scale)
        rows = self._ksp.getOperators()[0].getLocalSize()[0] - columns
        own = (rows - columns) * math.log(_ALPHA) + 2 * np.log(self._scale).sum()
        return super().log_determinant() - self._comm.allreduce(own)

    def _diagonal(self, like: Any, value: float) -> Mat:
        first, last = like.getOwnershipRange()
        size = last - first
        columns = np.arange(first, last, dtype=np.int32)
        return matrix(
            self._comm, SparseRows(np.arange(size + 1), columns, np.full(size, value)), size
        )

    def solve(
        self, residual: Floats, accuracy: float, reduction: float, pull: Floats | None
    ) -> tuple[Floats, int]:
        if pull is None:
            pull = np.zeros(len(self._scale))
            reduction = min(reduction, _AUGMENTED_REDUCTION)
        right = np.concatenate([-residual, -pull * self._scale / _ALPHA])
        both, iterations = self._run(right, 0.0, reduction)
        return both[len(residual) :] * self._scale, iterations
