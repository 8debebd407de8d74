"""A sequence of problems  minimise |J w + r|, each solved by the cheapest means that works. Collective."""

from collections.abc import Callable
from dataclasses import dataclass

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import ConvergenceError
from gpmpi.linear.hierarchy import Unknowns
from gpmpi.linear.krylov import Augmented, Cholesky, Krylov, Multigrid, NormalEquations, Stalled
from gpmpi.linear.normal import normal_rows
from gpmpi.parallel.matrices import Mat
from gpmpi.progress import Progress


@dataclass(frozen=True)
class Choice:
    """The ``kind`` of solver to start with; ``obstacle(kind)`` says why another may not be used, if so."""

    kind: str
    obstacle: Callable[[str], str]
    options: str = ""


class LeastSquares:
    """Keeps a preconditioner across changes of J while it works. ``labels`` groups J's rows by supernode."""

    def __init__(self, choice: Choice, labels: Ints, progress: Progress) -> None:
        self._choice, self._labels, self._progress = choice, labels, progress
        self.kind = choice.kind
        self._solver: Krylov | None = None
        self._jacobian: Mat = None
        self._stale = False

    def set_matrix(self, jacobian: Mat, unknowns: Unknowns | None) -> None:
        """Take ownership of a new J. ``unknowns`` is given if its columns have a new meaning."""
        old, self._jacobian = self._jacobian, jacobian
        if unknowns is None and isinstance(self._solver, NormalEquations):
            self._solver.use(jacobian)
            self._stale = True
        else:
            self._discard()
        if unknowns is not None:
            self._unknowns = unknowns
        if old is not None:
            old.destroy()

    def _discard(self) -> None:
        if self._solver is not None:
            self._solver.close()
        self._solver, self._stale = None, False

    def _build(self) -> Krylov:
        comm, jacobian = self._unknowns.cloud.comm, self._jacobian
        if self.kind == "augmented":
            self._solver = Augmented(comm, self._choice.options)
            self._solver.prepare(jacobian)
            return self._solver
        with self._progress.phase("products"):
            rows = normal_rows(comm, jacobian, self._labels)
        if self.kind == "multigrid":
            self._solver = Multigrid(comm, self._choice.options)
            self._solver.prepare(jacobian, rows, self._unknowns)
        else:
            self._solver = Cholesky(comm, self._choice.options)
            self._solver.prepare(jacobian, rows)
        return self._solver

    def _fall_back(self, reason: Stalled) -> None:
        count = self._unknowns.cloud.count
        sturdier = {"multigrid": "direct", "direct": "augmented"}.get(self.kind, "")
        obstacle = (
            self._choice.obstacle(sturdier) if sturdier else "The problem may have no solution, or many."
        )
        if obstacle:
            raise ConvergenceError(
                f"The linear solve on {count:,} points did not converge: {reason}. {obstacle}"
            )
        self._progress.say(f"  {reason}; changing to the {sturdier} solver")
        self.kind = sturdier

    def solve(self, residual: Floats, accuracy: float, reduction: float = 1e-6) -> Floats:
        """Return w, once its RMS error is ``accuracy`` or has fallen by ``reduction``."""
        while True:
            try:
                with self._progress.phase("preconditioner"):
                    solver = self._solver or self._build()
                with self._progress.phase("krylov"):
                    free, iterations = solver.solve(residual, accuracy, reduction)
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
