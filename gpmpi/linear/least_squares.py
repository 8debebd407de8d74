"""A sequence of problems  minimise |J w + r|, each solved by the cheapest means that works. Collective."""

from collections.abc import Callable
from dataclasses import dataclass

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.linear.hierarchy import Unknowns
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.krylov import Augmented, Cholesky, Krylov, Multigrid, NormalEquations, Stalled
from gpmpi.progress import Progress


@dataclass(frozen=True)
class Choice:
    """The ``kind`` of solver to start with; ``obstacle(kind)`` says why another may not be used, if so."""

    kind: str
    obstacle: Callable[[str], str]
    options: str = ""


_REBUILD_COST = 60  # Of a Cholesky factor, in iterations, roughly.
_SOLVERS: dict[str, Callable[..., Krylov]] = {
    "multigrid": Multigrid,
    "direct": Cholesky,
    "augmented": Augmented,
}


class LeastSquares:
    """Keeps a preconditioner across changes of J while it works."""

    def __init__(self, choice: Choice, progress: Progress) -> None:
        self._choice, self._progress = choice, progress
        self.kind = choice.kind
        self._solver: Krylov | None = None
        self._stale, self._wasted, self._determinant = False, 0, False

    def set_matrix(self, jacobian: Jacobian, unknowns: Unknowns | None) -> None:
        """Change J. ``unknowns`` is given if its columns have a new meaning."""
        self._jacobian = jacobian
        if unknowns is None and isinstance(self._solver, NormalEquations):
            self._solver.use(jacobian)
            self._stale = True
        else:
            self.close()
        if unknowns is not None:
            self._unknowns = unknowns

    def close(self) -> None:
        """Free the preconditioner."""
        if self._solver is not None:
            self._solver.close()
        self._solver, self._stale, self._wasted = None, False, 0

    def _build(self) -> Krylov:
        self._solver = _SOLVERS[self.kind](
            self._jacobian.comm, self._choice.options, self._determinant
        )
        self._solver.prepare(self._jacobian, self._unknowns)
        return self._solver

    def _fall_back(self, reason: Stalled) -> None:
        count = self._unknowns.cloud.count
        sturdier = {"multigrid": "direct", "direct": "augmented"}.get(self.kind, "")
        obstacle = (
            self._choice.obstacle(sturdier)
            if sturdier
            else "The problem may have no solution, or many."
        )
        if obstacle:
            raise ConvergenceError(
                f"The linear solve on {count:,} points did not converge: {reason}. {obstacle}"
            )
        self._progress.say(f"  {reason}; changing to the {sturdier} solver")
        self.kind = sturdier

    def ask_for_determinant(self) -> None:
        """Make the next solve factor H afresh, in a way that gives ``log_determinant``."""
        self.close()
        self.kind, self._determinant = "direct" if self.kind == "multigrid" else self.kind, True

    @property
    def log_determinant(self) -> float:
        assert self._solver is not None
        return self._solver.log_determinant()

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
                self.close()
                continue
            for note in solver.notes():
                self._progress.note(note)
            self._progress.krylov_iterations.append(iterations)
            self._wasted += self._stale * max(iterations - 1, 0) * (self.kind == "direct")
            if self._wasted > _REBUILD_COST:
                self.close()
            return free
