"""A sequence of problems  minimise |J w + r|, each solved by the cheapest means that works."""

from collections.abc import Callable
from dataclasses import dataclass

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError, Singular
from gpmpi.linear.hierarchy import Unknowns
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.krylov import Augmented, Cholesky, Krylov, Multigrid, NormalEquations, Stalled
from gpmpi.progress import Progress
from gpmpi.timing import phase

REDUCTION = 1e-6  # Of the error, in one solve. Gauss-Newton's next step takes up what is left.
_REBUILD_COST = 60  # Of a Cholesky factor, in iterations, roughly.
_STURDIER = {"multigrid": "direct", "direct": "augmented"}
_SOLVERS: dict[str, Callable[..., Krylov]] = {
    "multigrid": Multigrid,
    "direct": Cholesky,
    "augmented": Augmented,
}


@dataclass(frozen=True)
class Choice:
    """The ``kind`` of solver to start with, and the user's PETSc ``options``.

    ``obstacle(kind)`` says why another kind may not be used, or is empty.
    """

    kind: str
    obstacle: Callable[[str], str]
    options: str = ""


class LeastSquares:
    """Keeps a preconditioner across changes of J while it works. All is collective."""

    def __init__(self, choice: Choice, progress: Progress) -> None:
        self._choice = choice
        self._progress = progress
        self._kind = choice.kind
        self._determinant = False
        self._matrix: tuple[Jacobian, Unknowns] | None = None
        self._solver: Krylov | None = None
        self._stale = False  # Whether J has changed since the preconditioner was built.
        self._renews = False
        self._wasted = 0  # The iterations that this has cost.

    def set_matrix(self, jacobian: Jacobian, unknowns: Unknowns | None) -> None:
        """Change J. ``unknowns`` is given if its columns have a new meaning."""
        if unknowns is None and isinstance(self._solver, NormalEquations):
            self._solver.use(jacobian)
            self._stale = True
        else:
            self._discard_solver()
        if unknowns is None:
            assert self._matrix is not None
            unknowns = self._matrix[1]
        self._matrix = (jacobian, unknowns)

    def keep_fresh(self) -> None:
        """From now on renew the preconditioner with J, since each J will serve many solves."""
        self._renews = True

    def _discard_solver(self) -> None:
        if self._solver is not None:
            self._solver.close()
        self._solver = None
        self._stale = False
        self._wasted = 0

    def forget(self) -> None:
        """Free J and the preconditioner."""
        self._discard_solver()
        self._matrix = None

    def _ready_solver(self) -> Krylov:
        assert self._matrix is not None
        if self._solver is not None and self._stale and self._renews:
            self._stale = False
            with phase("preconditioner"):
                if not self._solver.renewed():
                    self._discard_solver()
        if self._solver is None:
            jacobian, unknowns = self._matrix
            options = self._choice.options
            self._solver = _SOLVERS[self._kind](jacobian.comm, options, self._determinant)
            with phase("preconditioner"):
                self._solver.prepare(jacobian, unknowns)
        return self._solver

    def _fall_back(self, reason: Stalled) -> None:
        assert self._matrix is not None
        sturdier = _STURDIER.get(self._kind)
        count = self._matrix[1].cloud.count
        cause = f"The linear solve on {count:,} points did not converge: {reason}."
        if sturdier is None:
            raise Singular(f"{cause} The problem may have no solution, or many.")
        obstacle = self._choice.obstacle(sturdier)
        if obstacle:
            raise ConvergenceError(f"{cause} {obstacle}")
        self._progress.say(f"  {reason}; changing to the {sturdier} solver")
        self._kind = sturdier

    @property
    def is_iterative(self) -> bool:
        """Whether each further digit costs many iterations."""
        return self._kind == "multigrid"

    def ask_for_determinant(self) -> None:
        """Make the next solve factor H afresh, in a way that gives ``log_determinant``."""
        self._discard_solver()
        self._determinant = True
        if self._kind == "multigrid":
            self._kind = "direct"

    @property
    def log_determinant(self) -> float:
        assert self._solver is not None
        return self._solver.log_determinant()

    def is_within(self, share: float) -> bool:
        """Tell whether one use of the present factor leaves at most this share of an error."""
        return isinstance(self._solver, Cholesky) and self._solver.missed <= share

    def all_at_once(self, pulls: Floats) -> Floats | None:
        """Return a rough w for each row of pulls, if the last solve left a factor that is fresh."""
        if self._solver is None or self._stale:
            return None
        with phase("krylov"):
            return self._solver.all_at_once(pulls)

    def solve(
        self, residual: Floats, accuracy: float, reduction: float, pull: Floats | None = None
    ) -> tuple[Floats, int]:
        """Return the w that minimises |J w + residual|² - 2 pull · w, and the iterations it took.

        It is found once its RMS error is ``accuracy``, or has fallen by ``reduction``. Raises
        ConvergenceError if the sturdiest solver that is allowed fails too.
        """
        while True:
            try:
                solver = self._ready_solver()
                with phase("krylov"):
                    free, iterations = solver.solve(residual, accuracy, reduction, pull)
                break
            except Stalled as reason:
                was_stale = self._stale
                self._discard_solver()
                if not was_stale:
                    self._fall_back(reason)
        for note in solver.notes():
            self._progress.note(note)
        if self._stale and self._kind == "direct":
            self._wasted += max(iterations - 1, 0)
        if self._wasted > _REBUILD_COST:
            self._discard_solver()
        return free, iterations
