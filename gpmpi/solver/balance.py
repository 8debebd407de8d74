"""Balance rows: each conservation law in its weak form, against a few smooth test functions ψ.

    ∫ (ψ source - ∇ψ · flux) + ∮ ψ flux · n = 0.

Where the points miss a detail, least squares answers with a faint false source all over the body,
and a weakly cooled or slender one answers that enormously. These rows forbid it. The fields at the
quadrature nodes come from stencils on their values. All is collective.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.boundary import Selector
from gpmpi.geometry.quadrature import Quadrature
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Interpolation
from gpmpi.model.laws import AtNodes, Laws
from gpmpi.parallel.collective import anywhere, together, total
from gpmpi.solver.consistency import Consistency
from gpmpi.solver.islands import Islands
from gpmpi.solver.level import Level
from gpmpi.solver.method import Constraints, Linearisation
from gpmpi.solver.weak_tests import Modes, Richness, Span, polynomials
from gpmpi.timing import phase

_FAINTEST = 1e-3  # Of what the unknowns' sizes could make an equation's terms, which may all be 0.
_LEAST_TERMS = 1e-100  # So that rows which are divided by them can still be squared.
_CANCELLED = 1e-11  # Of the longest row. A shorter one is what rounding left of no row at all.


class _Sums(NamedTuple):
    """The weak form of each law against each of its modes.

    ``residuals`` and ``terms`` have shape (laws, modes). The others were integrated.
    """

    residuals: Floats
    terms: Floats
    inside: Floats
    outflows: Floats
    ashore: Floats


class Seams(NamedTuple):
    """Where the data may jump: those of the equations, and those of the conditions."""

    inside: Sequence[Selector] = ()
    on_boundary: Sequence[Selector] = ()


class Design(NamedTuple):
    """The stencils have this ``kernel`` and read so many points as they ``reach``.

    The nodes suit a spacing that is wider than the level's by this ``coarseness``, and follow
    these ``branches`` of the data.
    """

    kernel: Kernel
    reach: int
    coarseness: float
    richness: Richness
    branches: Seams


class Balance:
    """The weak forms on one level. It amends a linearisation with the rows that may be held."""

    def __init__(
        self, level: Level, laws: Laws, design: Design, amplitudes: Floats, state: State
    ) -> None:
        """The ``state`` should be near the solution. It tells where conditions give the flux."""
        self._level = level
        self._laws = laws
        region = level.model.region
        dimension = level.model.dimension
        quadrature = Quadrature(
            level.model.tiling, level.cloud, design.coarseness * level.spacing, *design.branches
        )
        self.mismatch = quadrature.mismatch
        self._volume = quadrature.volume
        self._surface = quadrature.surface
        self._make_stencils(design.kernel, design.reach)
        evolution = level.model.evolution
        self._time: float | None = None
        self._rate = 0.0
        count = len(self._volume.weights) + len(self._surface.weights)
        self._pasts = np.zeros((count, len(evolution.levels) if evolution else 0))

        self._side = level.cloud.metric.side * level.cloud.metric.unit
        self._amplitudes = amplitudes
        self._smooth = np.outer(level.variation(state), np.append(1, 1 / self._side)).ravel()
        degree, count = design.richness
        self._degree = degree
        basis = polynomials(region, self._volume.coordinates, degree)
        on_surface = polynomials(region, self._surface.coordinates, degree)[0]
        span = Span(level.comm, self._volume, basis[0], degree)
        nodes = (self._volume, self._surface)
        self._consistency = Consistency(level.comm, *nodes, basis, on_surface, len(region.zones))
        _, _, is_open = self._tables(state, self._rate)
        self._modes: list[Modes] = [span.lowest(on_surface[held], count) for held in is_open.T]
        self.held = np.array([modes.held for modes in self._modes])

        signs = np.append(1.0, -np.ones(dimension))[:, None, None]
        basis *= signs * self._volume.weights[:, None]
        on_surface *= self._surface.weights[:, None]
        self._inner_tests = np.array([basis @ modes.coefficients for modes in self._modes])
        self._outer_tests = np.array([on_surface @ modes.coefficients for modes in self._modes])
        self._telling = np.array([modes.telling for modes in self._modes])
        self._first_island = self.held.shape[1]
        self.islands = Islands.of(level, self._volume, self._surface, state, is_open)
        if self.islands is not None:
            self._add(self.islands)
        self._rows: tuple[Constraints, Floats] | None = None  # And what they were divided by.
        self._over_the_run: Floats | None = None  # The rows' inner products, for one long step.
        self._last: tuple[State, float, _Sums] | None = None
        self._last_slopes: list[Floats] = []

    def _add(self, islands: Islands) -> None:
        inner, outer = (
            np.stack([each] * len(self.held)) for each in (islands.inner, islands.outer)
        )
        self._inner_tests = np.concatenate([self._inner_tests, inner], axis=3)
        self._outer_tests = np.concatenate([self._outer_tests, outer], axis=2)
        self.held = np.hstack([self.held, islands.held])
        self._telling = np.hstack([self._telling, islands.held])

    def _make_stencils(self, kernel: Kernel, reach: int) -> None:
        level = self._level
        dimension = level.model.dimension
        orders = np.eye(1 + dimension, dimension, -1, dtype=int).tolist()
        wanted = tuple(Functional.derivative(tuple(each)) for each in orders)
        nodes = np.concatenate([self._volume.coordinates, self._surface.coordinates])
        zones = np.concatenate([self._volume.zones, self._surface.zones])
        self._stencils = Interpolation(level.cloud, nodes, zones, kernel, reach, wanted)

    def begin_stage(self, time: float, rate: float, pasts: Floats) -> None:
        """Change to the laws of an implicit stage, given as to ``Level.at_stage``."""
        self._time = time
        self._rate = rate
        self._last = None
        with phase("balance"):
            self._pasts = self._stencils(pasts)[:, 0]

    def _at_nodes(self, state: State, rate: float) -> tuple[AtNodes, AtNodes]:
        """Return what the laws read inside, and on the surface."""
        fields = state.values.shape[1]
        per_field = 1 + self._level.model.dimension
        by_field = self._consistency.corrected(self._stencils(state.values).swapaxes(1, 2))
        jets = by_field.reshape(-1, fields * per_field)
        at = AtNodes(jets, state.constants, self._time, rate, self._pasts)
        count = len(self._volume.weights)
        return at.subset(slice(count)), at.subset(slice(count, None))

    def _tables(self, state: State, rate: float) -> tuple[Floats, Floats, Flags]:
        inner, outer = self._at_nodes(state, rate)
        with together(self._level.comm):
            inside = self._laws.inside(self._volume, inner)
            outflows, is_open, self._cancelling = self._laws.outflows(
                self._surface, outer, self._amplitudes, self._side
            )
        return inside, outflows, is_open

    def _integrated(self, inside: Floats, outflows: Floats, absolute: bool = False) -> Floats:
        """Return the sums of (nodes, laws, 1 + d) and (nodes, laws) terms: shape (laws, modes)."""
        inner = np.abs(self._inner_tests) if absolute else self._inner_tests
        outer = np.abs(self._outer_tests) if absolute else self._outer_tests
        own = (inside.transpose(1, 2, 0)[:, :, None] @ inner).sum(axis=1)
        own += outflows.T[:, None] @ outer
        return total(self._level.comm, own[:, 0])

    def _sums(self, state: State, rate: float) -> _Sums:
        """Several questions are asked of each solution, so the last sums are kept."""
        if self._last is None or self._last[0] is not state or self._last[1] != rate:
            self._last = (state, rate, self._summed(state, rate))
        return self._last[2]

    def _summed(self, state: State, rate: float) -> _Sums:
        inside, outflows, _ = self._tables(state, rate)
        sizes = np.zeros(inside.shape[-1])
        sizes[0] = 1.0
        sizes[1:] = np.append(_FAINTEST * self._smooth, np.abs(state.constants))
        terms = self._integrated(np.abs(inside) @ sizes, np.abs(outflows) @ sizes, absolute=True)
        terms = terms.max(axis=1, keepdims=True).clip(_LEAST_TERMS)
        residuals, ashore = self._residuals(state, inside[..., 0], outflows[..., 0])
        return _Sums(residuals, terms, inside, outflows, ashore)

    def _residuals(self, state: State, inside: Floats, outflows: Floats) -> tuple[Floats, Floats]:
        """Return those of the weak forms, and the fluxes on the shores of any islands."""
        residuals = self._integrated(inside, outflows)
        if self.islands is None:
            return residuals, np.empty((0, len(residuals), 1))
        ashore = self.islands.shore_fluxes(self._laws, state, self._time)
        residuals[:, self._first_island :] += self.islands.sums(ashore[..., 0])
        return residuals, ashore

    def imbalances(self, state: State) -> Floats:
        """Return what each weak form misses, as a share of its law's terms: shape (laws, modes)."""
        with phase("balance"):
            sums = self._sums(state, self._rate)
        return np.abs(sums.residuals) / sums.terms

    def worst(self, state: State) -> list[float]:
        """Return each law's largest imbalance. A flux from stencils may be infinite at a corner."""
        return [
            float(missed[telling].max() if telling.any() else missed.max())
            for missed, telling in zip(self.imbalances(state), self._telling, strict=True)
        ]

    def correction(self, state: State) -> Floats:
        """Return each unknown's RMS change, within the held modes, that would make them balance.

        That is Galerkin's estimate of the error in those modes. Each unknown needs a law.
        """
        level = self._level
        with phase("balance"):
            sums = self._sums(state, self._rate)
            rows = level.layout.values(self._slopes(sums)[0])
            basis = polynomials(level.model.region, level.cloud.coordinates, self._degree)[0]
        shapes = [basis @ modes.coefficients[:, modes.held] for modes in self._modes]
        matrix = np.hstack([rows[..., k] @ shape for k, shape in enumerate(shapes)])
        amounts = np.linalg.lstsq(total(level.comm, matrix), sums.residuals[self.held])[0]
        by_unknown = np.split(amounts, np.cumsum(self.held.sum(axis=1))[:-1])
        return level.rms(np.column_stack(list(map(np.matmul, shapes, by_unknown))))

    def _slopes(self, sums: _Sums) -> tuple[Floats, Floats]:
        """Return the held rows' slopes in z and in the constants."""
        layout = self._level.layout
        fields = len(layout.index)
        jets = len(self._smooth)
        on_entries = np.zeros((self.held.sum(), layout.size))
        on_constants = []
        for row, (law, mode) in zip(on_entries, np.argwhere(self.held), strict=True):
            inner = np.einsum(
                "njs,jn->ns", sums.inside[:, law], self._inner_tests[law, ..., mode].copy()
            )
            outer = sums.outflows[:, law] * self._outer_tests[law, :, mode, None]
            slopes = np.concatenate([inner, outer])[:, 1:]
            by_field = slopes[:, :jets].reshape(-1, fields, jets // fields)
            by_field = self._consistency.pulled_back(by_field).swapaxes(1, 2)
            row[:] = layout.of_values(self._stencils.transposed(by_field))
            on_constants.append(slopes[:, jets:].sum(axis=0))
            if self.islands is not None and mode >= self._first_island:
                more = self.islands.slopes(sums.ashore[:, law], mode - self._first_island)
                row += more[0]
                on_constants[-1] += more[1]
        return on_entries, total(self._level.comm, np.array(on_constants))

    def gaps(self, state: State) -> Floats:
        """Return by how much a state misses the rows, scaled as when they were last made."""
        assert self._rows is not None
        with phase("balance"):
            inner, outer = self._at_nodes(state, self._rate)
            with together(self._level.comm):
                inside = self._laws.inside(self._volume, inner, slopes=False)[..., 0]
                outflows = self._laws.outflows_again(self._cancelling, outer)
            return self._residuals(state, inside, outflows)[0][self.held] / self._rows[1]

    def __call__(self, linearisation: Linearisation) -> Linearisation:
        with phase("balance"):
            return self._amended(linearisation)

    def _products(self, on_entries: Floats) -> Floats:
        by_field = np.moveaxis(self._level.layout.values(on_entries), 2, 0).copy()
        return total(self._level.comm, np.stack([rows @ rows.T for rows in by_field], axis=2))

    def _scaled_rows(self, sums: _Sums) -> tuple[Constraints, Floats]:
        comm = self._level.comm
        scales = np.broadcast_to(sums.terms, self.held.shape)[self.held]
        on_entries, on_constants = (each / scales[:, None] for each in self._slopes(sums))
        lengths = np.sqrt(total(comm, np.square(on_entries).sum(axis=1)))
        on_entries[lengths < _CANCELLED * lengths.max()] = 0.0
        if self._over_the_run is None:
            products = self._products(on_entries)
        else:
            products = self._over_the_run / np.outer(scales, scales)[..., None]
        return Constraints(on_entries, on_constants, np.zeros(len(scales)), products), scales

    def _amended(self, linearisation: Linearisation) -> Linearisation:
        keys = self._level.model.problem.time
        if keys and self._over_the_run is None:
            # The same stencils read a value and its past, so their errors cancel in a short step.
            whole_run = self._sums(linearisation.state, 1 / keys.end)
            self._over_the_run = self._products(self._slopes(whole_run)[0])
        sums = self._sums(linearisation.state, self._rate)
        slopes = [each[..., 1:] for each in (sums.inside, sums.outflows, sums.ashore)]
        is_same = bool(self._last_slopes) and all(map(np.array_equal, slopes, self._last_slopes))
        if self._rows is None or anywhere(self._level.comm, not is_same):
            self._rows = self._scaled_rows(sums)
            self._last_slopes = slopes
        rows, scales = self._rows
        rows = rows._replace(residual=sums.residuals[self.held] / scales)
        return replace(linearisation, constraints=rows)
