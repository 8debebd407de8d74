"""A solved problem, which can be evaluated anywhere in its domain."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr, Symbol

from gpmpi.arrays import Floats, Indices
from gpmpi.errors import InputError, excerpt
from gpmpi.gp.kernels import Kernel
from gpmpi.language.algebra import Value, entries, shape
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula, Values
from gpmpi.language.symbols import Jet, jets_in
from gpmpi.model.model import Model
from gpmpi.model.outputs import read_output
from gpmpi.parallel.collective import Comm, together
from gpmpi.results.between import Blend, blend, linearly
from gpmpi.results.outputs import (
    Output,
    check_outputs,
    component_titles,
    flattened,
    measured,
    not_finite,
)
from gpmpi.results.snapshot import Comparison, Snapshot, check_orders, jets_by_unknown

_TIME_ROUNDING = 1e-9  # Of the run: how far short of its end the steps may fall by rounding.
_MOST_DIGITS = 13


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def _digits(value: float, error: float) -> int:
    """Return how many significant digits show a value to two digits of its error."""
    if not (0 < error < abs(value) < math.inf):
        return 3 if error else _MOST_DIGITS
    return min(max(math.ceil(math.log10(abs(value) / error)) + 2, 4), _MOST_DIGITS)


class Solution:
    """What ``solve`` and ``load`` return: the unknowns, as functions on the domain.

    Each rank holds its own collocation ``points`` and the ``values`` there. ``evaluate`` gives the
    unknowns, their derivatives and their uncertainty anywhere else, and ``output`` gives integrals
    and their kin. Only those two are collective. Printing a solution describes the solve.

    Attributes:
        comm: The ranks that share it.
        problem: The problem that it solves.
        summary: The figures that ``gpmpi run --json`` prints, such as ``error_estimate`` and
            the inferred ``parameters``.
        snapshots: One for a steady problem, or else one for each of the saved ``times``.
        comparisons: Coarser solutions, which give its outputs their errors.
        between: Further snapshots of a stepped problem, by which other times are interpolated.
        draws: Snapshots on fewer points that hold a fit's posterior samples, if the others do not.
    """

    def __init__(
        self,
        comm: Comm,
        model: Model,
        snapshots: Sequence[Snapshot],
        summary: dict[str, Any],
        comparisons: Sequence[Comparison] = (),
        between: Sequence[Snapshot] = (),
        draws: Sequence[Snapshot] = (),
    ) -> None:
        self.comm = comm
        self.model = model
        self.problem = model.problem
        self.snapshots = snapshots
        self.summary = summary
        self.comparisons = comparisons
        self.between = between
        self.draws = draws

    @property
    def sampled(self) -> Sequence[Snapshot]:
        """The snapshots that have posterior samples, by rising time."""
        return self.draws or [s for s in self.snapshots[-1:] if s.fields[0].samples is not None]

    @property
    def points(self) -> Floats:
        """This rank's collocation points at the last saved time, shape (points, coordinates)."""
        return self.snapshots[-1].cloud.coordinates

    @property
    def values(self) -> dict[str, Floats]:
        """Each unknown by name, at this rank's ``points``: shape (points,)."""
        fitted = [each["value"] for each in self.summary["parameters"].values()]
        known = self.model.known_parts(self.points, fitted, self.snapshots[-1].time)
        fields = zip(self.model.unknowns, self.snapshots[-1].fields, known.T, strict=True)
        return {name: field.values[:, 0] + part for name, field, part in fields}

    @property
    def coordinate_names(self) -> list[str]:
        """The coordinates, in the order in which ``evaluate`` takes their columns."""
        return [symbol.name for symbol in self.model.scope.coordinates]

    @property
    def partial(self) -> str | None:
        """What is missing, if the run that made this did not finish."""
        keys = self.problem.time
        if keys and self.summary["time"] < keys.end * (1 - _TIME_ROUNDING):
            return f"its run stopped at t = {self.summary['time']:g} of {keys.end:g}"
        return self.summary.get("unfinished")

    def _headline(self) -> str:
        summary = self.summary
        if self.partial:
            outcome = f"Partial, as {self.partial}. Computed"
        elif summary.get("converged", True):
            outcome = "Solved"
        else:
            outcome = "Stopped short of convergence"
        ranks = _counted(summary["ranks"], "rank")
        steps = _counted(summary["newton_steps"], "Gauss-Newton step")
        line = (
            f"{outcome} on {summary['points']:,} points and {ranks} by the {summary['method']} "
            f"method in {summary['seconds']['solve']:.2f} s, with {steps}"
        )
        if "time" in summary:
            line += f" in {summary['time_steps']} time steps to t = {summary['time']:g}"
        return line

    def _fit_lines(self) -> list[str]:
        summary = self.summary
        lines = [
            f"  the data narrow {name} {factor:.3g} times"
            for name, factor in summary.get("narrowing", {}).items()
        ]
        figures = (summary.get("noise", []), summary.get("cross_validation", []))
        for observed, noise, left_out in zip(self.model.observations, *figures, strict=False):
            lines.append(
                f"  {observed.title}: noise {noise:.3g}; readings left out are missed by "
                f"{left_out['rms']:.3g}, and {left_out['covered']:.0%} are within two deviations"
            )
        return lines

    def __str__(self) -> str:
        lines = [self._headline()]
        for name, estimate in self.summary["error_estimate"].items():
            line = f"  {name}: estimated RMS error {estimate:.1e}"
            error = self.summary.get("errors", {}).get(name)
            if error:
                line += f"; against [exact], RMS {error['rms']:.1e} and largest {error['max']:.1e}"
            lines.append(line)
        for name, found in self.summary["parameters"].items():
            lines.append(f"  {name} = {found['value']:.6g} ± {found['std']:.2g}")
        lines += self._fit_lines()
        if self.summary.get("imbalance"):
            lines.append(
                f"  sources and fluxes balance to {max(self.summary['imbalance'].values()):.0e}"
            )
        for name, (value, error) in flattened(self.model, self.summary.get("outputs", {})).items():
            lines.append(f"  {name} = {value:.{_digits(value, error)}g} ± {error:.1e}")
        return "\n".join(lines)

    def _coordinates(self, points: ArrayLike | Mapping[str, ArrayLike]) -> Floats:
        """Return the user's points with shape (points, coordinates), if all are in the domain."""
        names = self.coordinate_names
        try:
            if isinstance(points, Mapping):
                columns = np.broadcast_arrays(*(points[name] for name in names))
                points = np.column_stack([np.ravel(column) for column in columns])
            array = np.asarray(points, float)
            # A flat list is points on a line, or else one point or none.
            if array.ndim < 2 and (len(names) == 1 or array.size <= len(names)):
                array = array.reshape(-1, len(names))
        except (KeyError, TypeError, ValueError):
            array = np.empty(0)
        if array.ndim != 2 or array.shape[1] != len(names):
            raise InputError(
                "Give the points as numbers, with a column or a key for each of "
                f"{', '.join(names)}."
            )
        outside = np.flatnonzero(~self.model.contains(array))
        if outside.size:
            row = int(outside[0])
            where = self.model.region.describe(array[row])
            raise OutsideDomain(row, f"The point {where} is outside the domain.")
        return array

    @property
    def times(self) -> list[float]:
        """The saved times, of which a steady problem has none."""
        return [float(snapshot.time) for snapshot in self.snapshots if snapshot.time is not None]

    @cached_property
    def _in_time(self) -> list[Snapshot]:
        return sorted([*self.snapshots, *self.between], key=lambda each: each.time or 0.0)

    def _blend(self, coordinates: Floats) -> Blend:
        """Return the snapshots for each point, by their places in ``_in_time``."""
        if not self.times:
            return Blend(np.zeros((len(coordinates), 1), np.int64), np.ones((len(coordinates), 1)))
        times = np.array([snapshot.time for snapshot in self._in_time])
        pieces = self.summary.get("pieces", []) if self.between else []
        return blend(times, np.array(self.times), pieces, coordinates[:, -1])

    def _read(self, text: str) -> Value:
        """Parse an expression, and refuse one that needs more than the result holds."""
        model = self.model
        model.scope.renew()
        value = model.scope.tensor("the expression to evaluate", text)
        expressions = entries(value)
        model.interior("the expression to evaluate", text, expressions)
        model.refuse_jumps()
        jets = jets_in(expressions, model.unknowns)
        if any(any(jet.orders[model.dimension :]) for jet in jets):
            raise InputError(
                f"{excerpt(text)} takes a time derivative, which is not saved. "
                "Write it without one."
            )
        check_orders(model, self._kernels, expressions, excerpt(text))
        return value

    @property
    def _kernels(self) -> list[Kernel]:
        return [field.kernel for field in self.snapshots[-1].fields]

    def shape_of(self, text: str) -> tuple[int, ...]:
        """Return () for a scalar expression, (n,) for a vector and (n, m) for a matrix."""
        return shape(self._read(text))

    def components(self, text: str) -> list[str]:
        """Return a title for each column that ``evaluate`` gives an expression in a list."""
        return component_titles(self.model, text, self.shape_of(text))

    @property
    def outputs(self) -> dict[str, Output]:
        """The entries of [outputs], each with its ``value`` and its estimated ``error``."""
        outputs = self.summary.get("outputs", {})
        return {name: Output(each["value"], each["error"]) for name, each in outputs.items()}

    @property
    def history(self) -> dict[str, Floats]:
        """The [outputs] of a stepped run at every step, as the columns of a table.

        They are ``t``, and then each output or component, and its error as in ``error(drag)``.
        """
        columns: dict[str, Floats] = {}
        for name, output in self.summary.get("outputs", {}).items():
            if series := output.get("series"):
                columns["t"] = np.array(series["t"], float)
                values, errors = (np.array(series[key], float) for key in Output._fields)
                titles = component_titles(self.model, name, values.shape[1:])
                both = (each.reshape(-1, len(titles)).T for each in (values, errors))
                for title, value, error in zip(titles, *both, strict=True):
                    columns |= {title: value, f"error({title})": error}
        return columns

    def measured(self, outputs: Mapping[str, Value]) -> dict[str, Output]:
        """Return outputs that have been read, at the last saved time. Collective."""
        sampled = self.sampled[-1] if self.model.observations and self.sampled else None
        last = self.snapshots[-1]
        return measured(self.model, last, self.comparisons, sampled, self.summary, outputs)

    def output(self, text: str) -> Output:
        """Return one more output, written as in [outputs], with its estimated error. Collective.

        For example, ``solution.output("integral(dn(u), x_max)")``. It may name the entries of
        [outputs]. After time stepping it is taken at the last saved time. For a vector or a matrix,
        the value and the error are lists.

        Raises:
            InputError: On every rank, if it is invalid, is not a number, or is not finite.
        """
        model = self.model
        with together(self.comm):
            model.scope.renew()
            value = read_output(model.scope, model.interfaces, "the output", text, model.outputs)
            model.refuse_jumps()
            check_outputs(model, self._kernels, {text: value})
        found = self.measured({text: value})
        if not np.isfinite(found[text]).all():
            raise InputError(f"There is no value, because {not_finite(text)}.")
        return found[text]

    def _blended(
        self,
        snapshots: Sequence[Snapshot],
        blended: Blend,
        asked: tuple[list[Jet], Floats, Indices],
        samples: int | None = None,
    ) -> Floats:
        """Return some jets at some points in their zones, or else their ``samples``. Collective."""
        jets, coordinates, zones = asked
        found = np.zeros((len(coordinates), len(jets), *([samples + 1] if samples else [])))
        if not jets:
            return found
        rows, slots = np.nonzero(blended.weights)
        knots = blended.knots[rows, slots]
        for k in np.unique(np.concatenate(self.comm.allgather(np.unique(knots)))).tolist():
            own = rows[knots == k]
            places = coordinates[own, : self.model.dimension]
            there = snapshots[k].jets(self.model, jets, places, bool(samples), zones[own])
            found[own] += (blended.weights[own, slots[knots == k]] * there.T).T
        return found

    def _jets(self, jets: list[Jet], coordinates: Floats, zones: Indices, blended: Blend) -> Floats:
        """A sought field comes from the draws, whose points always resolve it. Collective."""
        found = self._blended(self._in_time, blended, (jets, coordinates, zones))
        sought = [k for k, jet in enumerate(jets) if jet.field in self.model.sought]
        if sought and self.draws:
            places = coordinates[:, : self.model.dimension]
            own = [jets[k] for k in sought]
            found[:, sought] = self.draws[0].jets(self.model, own, places, zones=zones)
        return found

    def _deviations(
        self, expressions: list[Expr], asked: tuple[list[Jet], Floats, Indices], given: Values
    ) -> Floats:
        """Return posterior deviations, shape (points, expressions). Collective.

        The samples are carried through each expression's linearisation about the values ``given``.
        The variance of interpolating between the points is added, for each jet independently.
        """
        jets, coordinates, _ = asked
        sampled = self.sampled
        samples = sampled[0].fields[0].samples if sampled else None
        if samples is None:
            raise InputError(
                "This result has no posterior samples. "
                "Run a steady problem with solver.samples = 100."
            )
        count = samples.shape[2]
        symbols = [*(jet.symbol for jet in jets), *map(Symbol, self.problem.parameters)]
        blended = linearly(np.array([each.time or 0.0 for each in sampled]), coordinates[:, -1])
        jet_samples = self._blended(sampled, blended, asked, count)
        parameter_samples = np.reshape(self.summary.get("parameter_samples", []), (-1, count))
        columns = []
        for expression in expressions:
            gradient = Formula(partial([expression], symbol)[0] for symbol in symbols)
            slopes = self.model.scope.evaluate(gradient, coordinates, given)
            by_jet = slopes[:, : len(jets), None] * jet_samples
            by_parameters = slopes[:, len(jets) :] @ parameter_samples
            moves = by_jet[..., :count].sum(axis=1) + by_parameters
            sampled_variance = np.square(moves).mean(axis=1)
            interpolation_variance = np.square(by_jet[..., count]).sum(axis=1)
            columns.append(np.sqrt(sampled_variance + interpolation_variance))
        return np.column_stack(columns)

    def evaluate(
        self,
        points: ArrayLike | Mapping[str, ArrayLike],
        of: str | Sequence[str] | None = None,
        std: bool = False,
    ) -> Floats:
        """Return the unknowns, or expressions in them, at points in the domain. Collective.

        Each rank passes its own points, or none, and gets their values. All ranks must pass the
        same ``of`` and ``std``. For example::

            solution.evaluate([[0.5, 0.5], [0.2, 0.7]])
            solution.evaluate({"x": np.linspace(0, 1, 50), "y": 0.5}, ["u", "diff(u, x)"])

        Args:
            points: Shape (points, coordinates), in the order of ``coordinate_names``; or a mapping
                from those names to arrays, which are broadcast together and flattened. After time
                stepping, t may be any time of the run.
            of: An expression in the problem's language, or a list of them. The default is the
                unknown, or the list of them if there are several.
            std: Return posterior standard deviations in place of values. This needs
                observations, or a steady problem that was solved with ``solver.samples``.

        Returns:
            For one expression, shape (points,) and then the axes of a vector or a matrix. For a
            list, a column for each scalar and each component, row by row.

        Raises:
            InputError: On every rank, if a point is outside the domain or at a time that the
                result lacks, if an expression is invalid or takes a derivative in time or one
                that the kernel lacks, or if ``std`` finds no samples.
        """
        unknowns = self.model.unknowns
        if of is None:
            of = unknowns[0] if len(unknowns) == 1 else unknowns
        texts = [of] if isinstance(of, str) else of
        with together(self.comm):
            tensors = [self._read(text) for text in texts]
            expressions = [entry for tensor in tensors for entry in entries(tensor)]
            coordinates = self._coordinates(points)
            blended = self._blend(coordinates)
            zones = self.model.zones_for(expressions, coordinates[:, : self.model.dimension])
        jets = jets_by_unknown(self.model, expressions)
        found = self._jets(jets, coordinates, zones, blended)
        with together(self.comm):
            given = {jet.symbol: column for jet, column in zip(jets, found.T, strict=True)}
            for name, parameter in self.summary["parameters"].items():
                given[Symbol(name)] = parameter["value"]
            values = self.model.evaluate(expressions, coordinates, zones, given)
        if std:
            values = self._deviations(expressions, (jets, coordinates, zones), given)
        return values.reshape(len(values), *shape(tensors[0])) if isinstance(of, str) else values


class OutsideDomain(InputError):
    """Raised with the point's row and a sentence about it."""

    def __str__(self) -> str:
        return f"{self.args[1]} The solution is defined only inside it."
