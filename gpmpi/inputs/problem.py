"""A problem as the user states it. The classes here are the tables of the problem file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainSerializer,
    PrivateAttr,
    Tag,
    model_validator,
)

from gpmpi.inputs.shapes import Domain
from gpmpi.inputs.values import (
    Count,
    Expression,
    FileName,
    HalfInteger,
    Learn,
    Number,
    Options,
    Positive,
    Table,
    Texts,
    Whole,
    as_text,
    increasing,
    listed,
    plain,
)

USUAL_COUNT = 2500
_LONGEST_VECTOR = 3  # An array no longer than this is a vector or a matrix, not values on a grid.
_MOST_TIME_STEPS = 100_000_000
_MOST_SNAPSHOTS = 10_000


def _definition(value: Any) -> Any:
    """Return an entry of [define] as a table, a function, an array, None or an expression."""
    if isinstance(value, dict | Tabulated):
        return Tabulated.model_validate(value)
    is_grid = isinstance(value, np.ndarray) and max(value.shape, default=0) > _LONGEST_VECTOR
    if value is None or callable(value) or is_grid:
        return value
    text = as_text(value)
    if not isinstance(text, str):
        raise ValueError("it must be a number, an expression in quotes or a list of these")
    return text


def _stored_definition(value: Any) -> Any:
    """A result stores arrays beside the keys, and Python functions not at all."""
    return value if isinstance(value, str | Tabulated) else None


def _columns(table: Any) -> Any:
    """Return the columns of a data frame or a mapping as lists. A number fills its column."""
    if any(getattr(getattr(table, "index", None), "names", ())):  # A frame that is indexed by t.
        table = table.reset_index()
    try:
        names = list(table.keys())
        arrays = np.broadcast_arrays(*(np.atleast_1d(table[name]) for name in names))
    except (AttributeError, ValueError):
        raise ValueError("it must be a data frame, or a dict of arrays of one length") from None
    columns = (each if each.dtype.kind in "iuf" else each.astype(str) for each in arrays)
    return {str(name): each.ravel().tolist() for name, each in zip(names, columns, strict=True)}


def _points_table(keys: Any) -> Any:
    """Let a bare number stand for the count."""
    return {"count": keys} if np.isscalar(keys) else keys


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested tables with its dotted path."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


Definition = Annotated[
    Any, BeforeValidator(_definition), PlainSerializer(_stored_definition, when_used="json")
]
PositiveSpan = Annotated[list[Positive], BeforeValidator(plain), AfterValidator(increasing)]
HalfIntegerSpan = Annotated[list[HalfInteger], BeforeValidator(plain), AfterValidator(increasing)]


class Tabulated(Table):
    """A coefficient from a CSV file."""

    file: FileName
    column: str
    coordinates: Texts | None = None


class Points(Table):
    """[points]: about how many there are or the ``tolerance`` to meet, and how they lie."""

    count: Count | None = None
    tolerance: Annotated[Positive, Field(ge=1e-12, lt=1)] | None = None
    max: Count | None = None
    boundary: Count | None = None
    layout: Literal["even", "grid", "random"] | None = None
    seed: Annotated[Whole, Field(ge=0)] = 0
    density: Expression | None = None

    @model_validator(mode="after")
    def _leave_an_interior(self) -> Self:
        if self.boundary is not None and self.boundary >= self.even:
            raise ValueError(
                "boundary is how many of the points lie on the boundary, so it must be below count"
            )
        if self.count and self.max and self.count > self.max:
            raise ValueError("count is above max, which is the most points to use")
        return self

    @property
    def even(self) -> int:
        """How many there are before any refinement."""
        return self.count or min(USUAL_COUNT, self.max or USUAL_COUNT)

    @property
    def is_laid(self) -> bool:
        """Whether the keys say how they lie."""
        return bool(self.layout or self.density or self.boundary)

    def scaled(self, count: int, dimension: int) -> Self:
        """Return the keys for another count of points that lie alike."""
        rim = self.boundary and round(self.boundary * (count / self.even) ** (1 - 1 / dimension))
        return self.model_copy(update={"count": count, "boundary": rim})


class KernelKeys(Table):
    """The keys of one kernel. One that is left out is None, and "learn" has it learnt."""

    family: Literal["matern", "gaussian"] | None = None
    nu: HalfInteger | Learn | None = None
    lengthscale: Positive | Learn | dict[str, Positive | Learn] | None = None
    amplitude: Positive | Learn | None = None
    nugget: Annotated[Number, Field(ge=0, le=1)] | Learn | None = None

    def given(self, key: str) -> Any:
        """Return the key's value, or None if it is left out or still to be learnt."""
        value = getattr(self, key)
        return None if value == "learn" else value


class Kernels(KernelKeys):
    """Keys for every unknown, and under ``of`` the tables [kernel.NAME]."""

    of: dict[str, KernelKeys] = {}

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, keys: Any) -> Any:
        """Move the tables that are named after unknowns under ``of``."""
        if not isinstance(keys, dict):
            return keys
        own = {
            key: value
            for key, value in keys.items()
            if isinstance(value, dict) and key not in cls.model_fields
        }
        gathered = {key: value for key, value in keys.items() if key not in own}
        if own:
            gathered["of"] = own
        return gathered

    def for_unknown(self, name: str) -> KernelKeys:
        """Return the shared keys, overridden by those of [kernel.NAME]."""
        shared = self.model_dump(exclude={"of"})
        own = self.of[name].model_dump(exclude_none=True) if name in self.of else {}
        return KernelKeys(**(shared | own))

    def as_keys(self) -> dict[str, Any]:
        """Return the table as it stands in a problem file."""
        keys = self.model_dump(exclude_none=True)
        by_unknown = keys.pop("of")
        return keys | by_unknown

    @property
    def unlearnt(self) -> list[str]:
        """The dotted paths, such as "u.lengthscale.x", of the keys that say "learn"."""
        return [path for path, value in _flattened(self.as_keys()) if value == "learn"]

    def filled(self, values: Mapping[str, float | str]) -> "Kernels":
        """Return a copy with these values at these paths."""
        keys = self.as_keys()
        for path, value in values.items():
            *tables, last = path.split(".")
            table = keys
            for name in tables:
                table = table.setdefault(name, {})
            table[last] = value
        return Kernels(**keys)


class Learning(Table):
    """[learning]: the loss that a kernel is learnt by, and the ranges that are searched."""

    loss: Literal["profiled", "bayes", "kernel-flow"] = "profiled"
    points: Annotated[Count, Field(ge=10)] | None = None
    lengthscale: PositiveSpan | None = None
    nu: HalfIntegerSpan | None = None
    subsamples: Annotated[Count, Field(le=100)] = 4


class Solver(Table):
    """[solver]: the factor's pattern, the linear solver, and when Gauss-Newton stops."""

    method: Literal["auto", "sparse", "dense"] = "auto"
    neighbours: Annotated[Count, Field(le=2000)] | None = None
    rho: Annotated[Number, Field(ge=1, le=1000)] | None = None
    supernode: Annotated[Count, Field(le=256)] | None = None
    ordering: Literal["interleaved", "values-first"] = "interleaved"
    linear: Literal["auto", "direct", "multigrid"] = "auto"
    tolerance: Annotated[Positive, Field(lt=1)] | None = None
    max_steps: Count = 50
    steps: Count | None = None
    samples: Annotated[Count, Field(ge=10, le=10_000)] | None = None
    balance: bool = True
    petsc: Options = ""

    @model_validator(mode="after")
    def _one_pattern(self) -> Self:
        if self.neighbours is not None and self.rho is not None:
            raise ValueError("neighbours and rho are two ways to set the pattern, so give only one")
        return self


class Time(Table):
    """[time]: stepping from the ``initial`` conditions to ``end``, by fixed or adapted steps."""

    end: Positive
    initial: Texts
    step: Positive | None = None
    tolerance: Annotated[Positive, Field(ge=1e-12, lt=1)] | None = None
    scheme: Literal["esdirk4", "crank-nicolson"] = "esdirk4"
    save_every: Positive | None = None
    adapt: bool | None = None
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 30.0

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.step and self.tolerance:
            raise ValueError("step fixes the step and tolerance adapts it, so give only one")
        too_many_steps = self.step and self.end > _MOST_TIME_STEPS * self.step
        too_many_snapshots = self.save_every and self.end > _MOST_SNAPSHOTS * self.save_every
        if too_many_steps or too_many_snapshots:
            raise ValueError(
                f"it asks for more than the limit of {_MOST_TIME_STEPS:,} steps "
                f"or {_MOST_SNAPSHOTS:,} snapshots"
            )
        return self


class Parameter(Table):
    """An entry of [parameters]: a constant that is found from the observations."""

    guess: Number
    prior_std: Positive | None = None


class Observations(Table):
    """An entry of [[observations]]: noisy values ``of`` an expression, in one column of a table.

    That is a CSV ``file``, or ``data``: a data frame, or arrays by the names of their columns.
    """

    file: FileName | None = None
    data: Annotated[dict[str, list[Any]], BeforeValidator(_columns)] | None = None
    column: str | None = None
    of: str
    noise: Positive | str

    @model_validator(mode="after")
    def _one_table(self) -> Self:
        if (self.file is None) == (self.data is None):
            raise ValueError("it must have either a file or data")
        return self


class Limited(Table):
    """An entry of ``equations`` that holds only ``in`` some regions."""

    regions: Texts = Field(alias="in", min_length=1)
    equation: str


class Interface(Table):
    """An entry of [interfaces]: ``conditions`` on the surface ``between`` two regions."""

    between: Annotated[Texts, Field(min_length=2, max_length=2)]
    conditions: Texts = []


def _form(entry: Any) -> str:
    return "[table]" if isinstance(entry, dict | Limited) else "[text]"


Stated = Annotated[
    Annotated[str, Tag("[text]")] | Annotated[Limited, Tag("[table]")], Discriminator(_form)
]


class Tuning(Table):
    """The tables that apply to scattered data as well as to a problem."""

    kernel: Kernels = Field(default_factory=Kernels)
    learning: Learning = Field(default_factory=Learning)
    solver: Solver = Field(default_factory=Solver)

    def opened(self) -> Self:
        """Return a copy in which the lengthscale is to be learnt, if nothing else is."""
        kernel = self.kernel
        if not kernel.unlearnt:
            kernel = kernel.filled({"lengthscale": "learn"})
        return self.model_copy(update={"kernel": kernel})


class Problem(Tuning):
    """A problem. Its arguments are the keys of the problem file; tables may be dicts.

    In ``define``, a value may also be a function of the coordinate arrays, or an array of values on
    an even grid over the domain's bounding box. Raises InputError for a key that is unknown,
    missing or out of range. Expressions and files are read only when the problem is solved.
    """

    unknowns: Texts = Field(min_length=1, max_length=32)
    equations: Annotated[list[Stated], BeforeValidator(listed), Field(min_length=1, max_length=32)]
    define: dict[str, Definition] = {}
    domain: Domain
    boundary: dict[str, Texts] = {}
    interfaces: dict[str, Interface] = {}
    points: Annotated[Points, BeforeValidator(_points_table)] = Field(default_factory=Points)
    guess: dict[str, Expression] = {}
    exact: dict[str, Expression] = {}
    time: Time | None = None
    parameters: dict[str, Parameter] = Field({}, max_length=100)
    observations: list[Observations] = []
    outputs: dict[str, Expression] = Field({}, max_length=100)

    _folder: Path = PrivateAttr(default_factory=Path)

    @property
    def folder(self) -> Path:
        """What file names are relative to."""
        return self._folder

    @property
    def is_laid(self) -> bool:
        """Whether the points are not sure to be graded, as those of a steady solve are."""
        is_dense = self.solver.method == "dense" or self.kernel.family == "gaussian"
        return bool(self.points.is_laid or is_dense or self.time or self.solver.steps)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The definitions that are given as values on a grid."""
        return {name: value for name, value in self.define.items() if isinstance(value, np.ndarray)}

    def within(self, folder: Path) -> Self:
        """Make its file names relative to ``folder``, in place, and return it."""
        self._folder = folder
        return self

    def as_keys(self, mode: str = "python") -> dict[str, Any]:
        """Return the keys of the problem file that states this problem.

        With ``mode="json"``, a definition that is an array or a function becomes None.
        """
        unused = {name for name in ("outputs", "interfaces") if not getattr(self, name)}
        keys = self.model_dump(mode=mode, exclude_none=True, exclude=unused, by_alias=True)
        return keys | {"kernel": self.kernel.as_keys()}

    def updated(self, **tables: Any) -> "Problem":
        """Return a copy in which the given keys of the given tables are replaced.

        The domain, and any value that is not a dict, is replaced whole.
        """
        keys = self.as_keys()
        for name, value in tables.items():
            if name == "points":
                value = _points_table(value)
            if isinstance(value, dict) and name != "domain":
                value = keys.get(name, {}) | value
            keys[name] = value
        return Problem(**keys).within(self.folder)
