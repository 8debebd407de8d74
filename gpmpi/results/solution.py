"""A solved problem, which can be evaluated anywhere in its domain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr, Symbol

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import InputError, excerpt
from gpmpi.gp.kernels import Functional
from gpmpi.gp.prediction import Field, predict
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula, Values
from gpmpi.language.symbols import Jet, jets_in
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, Route, together
from gpmpi.spatial.cloud import Cloud

_TIME_ROUNDING = 1e-9  # Of the run.


@dataclass(frozen=True)
class Snapshot:
    """The unknowns at one time, or at any time for a steady problem."""

    cloud: Cloud
    fields: list[Field]
    time: float | None = None
    state: Floats | None = None  # What time stepping needs to go on from here.


class Solution:
    """Each rank holds its own points. ``summary`` has the figures that ``gpmpi run --json`` prints."""

    def __init__(
        self, comm: Comm, model: Model, snapshots: Sequence[Snapshot], summary: dict[str, Any]
    ) -> None:
        self.comm, self.model, self.snapshots, self.summary = comm, model, snapshots, summary
        self.problem = model.problem

    @property
    def points(self) -> Floats:
        """This rank's collocation points, shape (points, coordinates)."""
        return self.snapshots[-1].cloud.coordinates

    @property
    def values(self) -> dict[str, Floats]:
        """Each unknown at this rank's ``points``."""
        return {
            name: field.values[:, 0]
            for name, field in zip(self.model.unknowns, self.snapshots[-1].fields, strict=True)
        }

    @property
    def coordinate_names(self) -> list[str]:
        return [symbol.name for symbol in self.model.scope.coordinates]

    @property
    def partial(self) -> str | None:
        """What is missing, if the run that made this did not finish."""
        keys = self.problem.time
        if keys and self.summary["time"] < keys.end * (1 - _TIME_ROUNDING):
            return f"its run stopped at t = {self.summary['time']:g} of {keys.end:g}"
        return self.summary.get("unfinished")

    def __str__(self) -> str:
        summary = self.summary
        steps, ranks = summary["newton_steps"], summary["ranks"]
        outcome = "Solved" if summary.get("converged", True) else "Stopped short of convergence"
        outcome = f"Partial, as {self.partial}. Computed" if self.partial else outcome
        lines = [
            f"{outcome} on {summary['points']:,} points and {ranks} rank{'s' * (ranks > 1)} by the {summary['method']} "
            f"method in {summary['seconds']['solve']:.2f} s, with {steps} Gauss-Newton step{'s' * (steps > 1)}"
        ]
        if "time" in summary:
            lines[0] += f" in {summary['time_steps']} time steps to t = {summary['time']:g}"
        for name, estimate in summary["error_estimate"].items():
            lines.append(f"  {name}: estimated RMS error {estimate:.1e}")
            if error := summary.get("errors", {}).get(name):
                lines[-1] += (
                    f"; against [exact], RMS {error['rms']:.1e} and largest {error['max']:.1e}"
                )
        lines += [
            f"  {name} = {p['value']:.6g} ± {p['std']:.2g}"
            for name, p in summary["parameters"].items()
        ]
        return "\n".join(lines)

    def _coordinates(self, points: ArrayLike | Mapping[str, ArrayLike]) -> Floats:
        names, region = self.coordinate_names, self.model.region
        try:
            if isinstance(points, Mapping):
                points = np.column_stack(
                    [np.ravel(x) for x in np.broadcast_arrays(*(points[n] for n in names))]
                )
            array = np.asarray(points, float)
            array = (
                array.reshape(-1, len(names))
                if array.ndim < 2 and (len(names) == 1 or array.size <= len(names))
                else array
            )
        except (KeyError, TypeError, ValueError):
            array = np.empty(0)
        if array.ndim != 2 or array.shape[1] != len(names):
            raise InputError(
                f"Give the points as numbers, with a column or a key for each of {', '.join(names)}."
            )
        for row in np.flatnonzero(~self.model.contains(array))[:1]:
            raise OutsideDomain(
                int(row), f"The point {region.describe(array[row])} is outside the domain."
            )
        return array

    @property
    def times(self) -> list[float]:
        """The saved times, of which a steady problem has none."""
        return [float(snapshot.time) for snapshot in self.snapshots if snapshot.time is not None]

    def _saved(self, coordinates: Floats) -> Ints:
        """Return the snapshot for each point."""
        if not (times := np.array(self.times)).size:
            return np.zeros(len(coordinates), np.int64)
        which = np.searchsorted((times[1:] + times[:-1]) / 2, coordinates[:, -1])
        for row in np.flatnonzero(~(np.abs(times[which] - coordinates[:, -1]) <= 1e-7 * times[-1]))[
            :1
        ]:
            raise InputError(
                f"t = {coordinates[row, -1]:g} was not saved; the nearest time that was is {times[which[row]]:.10g}. "
                "Ask for that, or run again with time.save_every."
            )
        return which

    def _read(self, text: str) -> Expr:
        model = self.model
        model.scope.renew()
        expression = model.scope.expression("the expression to evaluate", text)
        model.interior("the expression to evaluate", text, [expression])
        model.refuse_jumps()
        if any(any(jet.orders[model.dimension :]) for jet in jets_in([expression], model.unknowns)):
            raise InputError(
                f"{excerpt(text)} takes a time derivative, which is not saved. Write it without one."
            )
        for name, field in zip(model.unknowns, self.snapshots[-1].fields, strict=True):
            order = max((sum(jet.orders) for jet in jets_in([expression], [name])), default=0)
            if not field.kernel.admits(order):
                raise InputError(
                    f"{excerpt(text)} takes a derivative of order {order}, which the Matérn kernel with "
                    f"nu = {field.kernel.nu} does not have. Solve with kernel.nu of at least {order + 0.5}."
                )
        return expression

    def _jets(
        self, snapshot: Snapshot, jets: list[Jet], coordinates: Floats, spread: bool = False
    ) -> Floats:
        cloud = snapshot.cloud
        dense = snapshot.fields[0].weights is not None and not spread
        home = (
            np.full(len(coordinates), self.comm.rank)
            if dense
            else cloud.home(cloud.metric(coordinates))
        )
        route = Route(self.comm, home)
        arrived = route.send(coordinates)
        order = np.argsort(cloud.metric.curve.keys(cloud.metric(arrived)))
        wanted = [
            tuple(
                Functional.derivative(j.orders[: self.model.dimension])
                for j in jets
                if j.field == name
            )
            for name in self.model.unknowns
        ]
        found = np.hstack(predict(cloud, snapshot.fields, wanted, arrived[order], spread))
        return route.answer(found[np.argsort(order)])

    def _deviations(
        self, expressions: list[Expr], jets: list[Jet], coordinates: Floats, given: Values
    ) -> Floats:
        """Carry the samples through each expression's linearisation."""
        if (samples := self.snapshots[-1].fields[0].samples) is None:
            raise InputError(
                "This result has no posterior samples. Run a steady problem with solver.samples = 100."
            )
        count, names = (
            samples.shape[2],
            [*(jet.symbol for jet in jets), *map(Symbol, self.problem.parameters)],
        )
        drawn = (
            self._jets(self.snapshots[-1], jets, coordinates, True)
            if jets
            else np.empty((len(coordinates), 0, count + 1))
        )
        constants, columns = np.reshape(self.summary.get("parameter_samples", []), (-1, count)), []
        for expression in expressions:
            slopes = self.model.scope.evaluate(
                Formula(partial([expression], name)[0] for name in names), coordinates, given
            )
            moves = slopes[:, : len(jets), None] * drawn
            through = moves[..., :count].sum(axis=1) + slopes[:, len(jets) :] @ constants
            columns.append(
                np.sqrt(np.square(through).mean(axis=1) + np.square(moves[..., count]).sum(axis=1))
            )
        return np.column_stack(columns)

    def evaluate(
        self,
        points: ArrayLike | Mapping[str, ArrayLike],
        of: str | Sequence[str] | None = None,
        std: bool = False,
    ) -> Floats:
        """Return an expression, such as "diff(u, x)", at points in the domain. Collective.

        ``points`` has a column, or a key, for each coordinate. Each rank passes its own, or none, and gets
        their values: shape (points,) for one expression, or (points, expressions) for a list. The
        default is the unknown, or the list of them. With ``std``, return their posterior standard deviations.
        """
        unknowns = self.model.unknowns
        of = (unknowns[0] if len(unknowns) == 1 else unknowns) if of is None else of
        with together(self.comm):
            expressions = [self._read(text) for text in ([of] if isinstance(of, str) else of)]
            coordinates = self._coordinates(points)
            which = self._saved(coordinates)
        jets = [jet for name in unknowns for jet in jets_in(expressions, [name])]
        found = np.empty((len(coordinates), len(jets)))
        for k in sorted(set().union(*self.comm.allgather(set(which.tolist())))) if jets else ():
            found[which == k] = self._jets(
                self.snapshots[k], jets, coordinates[which == k, : self.model.dimension]
            )
        with together(self.comm):
            given = {jet.symbol: column for jet, column in zip(jets, found.T, strict=True)}
            given |= {
                Symbol(name): each["value"] for name, each in self.summary["parameters"].items()
            }
            values = self.model.scope.evaluate(Formula(expressions), coordinates, given)
        if std:
            values = self._deviations(expressions, jets, coordinates, given)
        return values[:, 0] if isinstance(of, str) else values


class OutsideDomain(InputError):
    """Raised with the point's row and a sentence about it."""

    def __str__(self) -> str:
        return f"{self.args[1]} The solution is defined only inside it."
