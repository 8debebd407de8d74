"""When balance rows are held, and how well a solution balances. All is collective."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State
from gpmpi.model.laws import Laws
from gpmpi.model.model import Model
from gpmpi.solver.approach import Approach, Rule
from gpmpi.solver.balance import Balance, Design, Seams
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.globalisers import whole_steps
from gpmpi.solver.level import Level
from gpmpi.solver.newton import Discretisation, Outcome, gauss_newton
from gpmpi.solver.plan import Plan
from gpmpi.solver.weak_tests import RICH, USUAL, Richness
from gpmpi.timing import phase

# Rows are held once a solution misses them by this share of its difference from a coarser one. With
# less, the error that they would remove is well within what that difference gives as its estimate.
_NOTICEABLE = 0.1
_NEGLIGIBLE = 1e-9  # Of the terms: the least imbalance that is mended,
_WITHOUT_A_START = 1e-6  # and the least if there is no coarser solution.
_ALWAYS = 1e-4  # An imbalance that is mended however far off the coarser solution was.
# Times the local error. A difference between levels is a few hundred times it, unless a soft mode
_SOFT = 3000.0  # magnifies some faint imbalance. Then any is mended,
_ROUNDED = 1e-7  # if the difference is above this share of the solution.
_SOFT_IF_FOLDED = 20_000.0  # The usual ratio is then 2,000 to 10,000.
_SURE = 3.0  # Times the quadrature's own mismatch, likewise.
_GROSS = 0.01  # An imbalance that shows an unresolved singularity.
_STURDY_NU = 2.5  # For the stencils beside one. Smoother ones overshoot.
_COARSENESS = {1: 1.0, 2: 1.0, 3: 1.7}  # By dimension, so that there are 1 to 3 nodes a point.
_MOST_TO_MEASURE = 2500  # Points' worth of nodes, for a first look at the balance.
_ANOTHER_RULE = 1.3  # Times the spacing of its nodes.


class Balanced(NamedTuple):
    """An ``outcome`` of this ``system``, and what each law misses, by its equation's number."""

    system: Discretisation
    outcome: Outcome
    imbalance: dict[int, float]


def _seams(model: Model) -> Seams:
    """Return where the data may jump, except along what moves in time."""
    residuals = [equation.residual for equation in model.everything]
    count = len(model.equations)
    return Seams(
        *(model.branches(each, fixed=True) for each in (residuals[:count], residuals[count:]))
    )


class Conservation:
    """Holds the rows only where a balance fails, since each costs a solve.

    One serves all the levels of a solve. Once it has held them, it does so from the first step.
    """

    def __init__(self, laws: Laws, folds: bool) -> None:
        self._laws = laws
        self._soft = _SOFT_IF_FOLDED if folds else _SOFT
        self._failed_by = 0.0  # What the last level missed, if it needed the rows.

    @property
    def holds(self) -> bool:
        return self._failed_by > 0

    @classmethod
    def of(cls, model: Model, plan: Plan) -> "Conservation | None":
        """Return None if nothing can be balanced. Not collective."""
        is_plain = plan.dense or plan.settings.steps or not plan.settings.balance
        if is_plain or model.dimension > 3 or model.region.is_cloud:
            return None
        with phase("balance"):
            laws = Laws(model)
        return cls(laws, plan.study.folds) if laws.laws else None

    def _design(self, level: Level, plan: Plan) -> Design:
        dimension = level.model.dimension
        kernel = max(plan.kernels, key=lambda kernel: kernel.nu)
        coarseness = _COARSENESS[dimension]
        richness = USUAL[dimension]
        branches = _seams(level.model)
        if not self._failed_by:
            branches = Seams()
            coarseness *= max(level.cloud.count / _MOST_TO_MEASURE, 1.0) ** (1 / dimension)
        if dimension == 3 and self._failed_by > _GROSS and level.is_singular:
            kernel = replace(kernel, nu=_STURDY_NU)
            richness = Richness(
                RICH.degree, max(RICH.held // len(self._laws.laws) ** 2, richness.held)
            )
        return Design(kernel, plan.reach, coarseness, richness, branches)

    def _balance(
        self, system: Discretisation, plan: Plan, state: State, coarser: float = 1.0
    ) -> Balance:
        level = system.level
        with phase("balance"):
            design = self._design(level, plan)
            design = design._replace(coarseness=coarser * design.coarseness)
            return Balance(level, self._laws, design, system.method.amplitudes, state)

    def _harmless(
        self, system: Discretisation, balance: Balance, state: State, near: State
    ) -> float:
        """Return the imbalance that may be left, given the state that a coarser level predicted."""
        level = system.level

        def in_amplitudes(sizes: Floats) -> float:
            return float(np.linalg.norm((sizes / system.method.amplitudes)[level.model.firm]))

        moved = in_amplitudes(level.norms(state - near))
        size = in_amplitudes(level.variation(state))
        if moved > _ROUNDED * size and balance.held.any():
            local = np.sqrt(
                level.comm.allreduce(system.method.roughness(state) @ level.shares.max(axis=1))
            )
            if moved > self._soft * local:
                return 0.0
            model = level.model
            is_square = len(self._laws.laws) == len(model.unknowns) and not model.floating
            if is_square and in_amplitudes(balance.correction(state)) > _NOTICEABLE * moved:
                return 0.0
        return min(max(_NOTICEABLE * moved / (size or 1.0), _NEGLIGIBLE), _ALWAYS)

    def _failure(
        self, system: Discretisation, balance: Balance, state: State, near: State | None
    ) -> float:
        """Return the largest imbalance that the rows could mend, or 0 if it is too small to."""
        if balance.islands:  # Without their rows the state says nothing of the other modes.
            return 2 * _GROSS
        least = _WITHOUT_A_START if near is None else self._harmless(system, balance, state, near)
        missed = float(balance.imbalances(state)[balance.held].max(initial=0.0))
        return missed if missed > max(least, _SURE * balance.mismatch) else 0.0

    def _is_the_rules_fault(
        self, system: Discretisation, plan: Plan, state: State, balance: Balance
    ) -> bool:
        """Tell whether a first look shows only its own error, as another rule disagrees with it."""
        if balance.islands:
            return False
        seen = balance.imbalances(state)
        if system.level.cloud.count <= _MOST_TO_MEASURE or seen.max() > _WITHOUT_A_START:
            return False
        other = self._balance(system, plan, state, _ANOTHER_RULE).imbalances(state)
        return other.shape == seen.shape and _SURE * np.abs(other - seen).max() > seen.max()

    def needed(self, system: Discretisation, plan: Plan, state: State) -> Balance | None:
        """Return the rows for a fit that starts from this state, if it fails to balance."""
        balance = self._balance(system, plan, state)
        self._failed_by = max(*balance.worst(state), _ALWAYS if balance.islands else 0.0)
        if self._failed_by < _ALWAYS:
            self._failed_by = 0.0
            return None
        return self.held(system, plan, state)

    def foreseen(self, system: Discretisation, plan: Plan, is_rough: bool) -> Balance | None:
        """Return the rows for stepping, if the solution ``is_rough`` or may become so.

        Transport gets none, since it would carry in a false source from the inlet, where the tests
        vanish.
        """
        level = system.level
        assert level.model.evolution is not None
        if max(level.model.evolution.orders) > 1 or not self._laws.only_diffuse:
            return None
        is_graded = level.is_refined and level.model.dimension > 1
        is_rough = is_rough or is_graded or level.is_singular or any(_seams(level.model))
        if not (is_rough or level.model.region.interfaces):
            return None
        self._failed_by = _GROSS
        balance = self.held(system, plan, level.state(1.0))  # At 0 a flux may degenerate.
        return balance if balance and (is_rough or balance.islands) else None

    def held(self, system: Discretisation, plan: Plan, state: State) -> Balance | None:
        """Return the rows, unless there are none to hold."""
        balance = self._balance(system, plan, state)
        return balance if balance.held.any() else None

    def _held_at_once(
        self, system: Discretisation, plan: Plan, approach: Approach, near: State, rule: Rule
    ) -> tuple[Discretisation, Outcome | None, Balance]:
        balance = self._balance(system, plan, near)
        if balance.held.any():
            system = replace(system, amended=balance)
        return system, approach.finished(system, near, rule), balance

    def _held_if_needed(
        self, system: Discretisation, plan: Plan, approach: Approach, near: State | None, rule: Rule
    ) -> tuple[Discretisation, Outcome, Balance]:
        self._failed_by = 0.0
        outcome = approach(system, near, rule)
        state = outcome.state
        balance = self._balance(system, plan, state)
        missed = self._failure(system, balance, state, near)
        if missed and not self._is_the_rules_fault(system, plan, state, balance):
            self._failed_by = missed
            balance = self._balance(system, plan, state)  # As fine as the points, this time.
            self._failed_by = self._failure(system, balance, state, near)
        if not self._failed_by:
            return system, outcome, balance
        held = replace(system, amended=balance)
        with suppress(NewtonFailure):  # A line search would refuse, as the equations are met.
            return held, gauss_newton(held, state, whole_steps, rule), balance
        return system, outcome, balance

    def solved(
        self, system: Discretisation, plan: Plan, approach: Approach, near: State | None, rule: Rule
    ) -> Balanced:
        """Reach a solution as ``approach`` does, and make it balance."""
        outcome = None
        if self.holds and near is not None:
            amended, outcome, balance = self._held_at_once(system, plan, approach, near, rule)
        if outcome is None:
            amended, outcome, balance = self._held_if_needed(system, plan, approach, near, rule)
        missed = balance.worst(outcome.state)
        rows = [law.row for law in self._laws.laws]
        return Balanced(amended, outcome, dict(zip(rows, missed, strict=True)))
