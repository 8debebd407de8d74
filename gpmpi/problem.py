"""A problem as the user states it. The classes here are the tables of the problem file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from gpmpi.validation import explain

MOST_DIMENSIONS = 10
MOST_POINTS = 10**9


def _plain(value: Any) -> Any:
    """Turn NumPy's numbers and arrays, and tuples, into Python's numbers and lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _whole(value: Any) -> Any:
    """Let 1e6 be a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else _plain(value)


def _as_text(value: Any) -> Any:
    """Write a number, or a list, as the expression that stands for it."""
    value = _plain(value)
    if isinstance(value, list):
        return f"[{', '.join(str(_as_text(item)) for item in value)}]"
    if isinstance(value, float) and not np.isfinite(value):
        raise ValueError("it must be a finite number")
    return repr(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _definition(value: Any) -> Any:
    if isinstance(value, dict | Tabulated):
        return Tabulated.model_validate(value)
    if value is None or callable(value) or (isinstance(value, np.ndarray) and max(value.shape, default=0) > 3):
        return value
    if not isinstance(text := _as_text(value), str):
        raise ValueError("it must be a number, an expression in quotes or a list of these")
    return text


def _increasing(span: list[float]) -> list[float]:
    if len(span) != 2 or not span[0] < span[1] or not np.isfinite(span[1] - span[0]):
        raise ValueError("it must be [low, high] with low below high")
    return span


def _half_integer(nu: float) -> float:
    if not (1.5 <= nu <= 10.5 and (nu - 0.5).is_integer()):
        raise ValueError("it must be one of 1.5, 2.5, ..., 10.5")
    return nu


def _solver_options(text: str) -> str:
    """PETSc's options can also import code and write files, which a problem file must not."""
    name = ""
    for word in text.lower().split():
        if re.fullmatch(r"-(ksp|pc|mat|mg|sub)_\w+", word):
            name, allowed = word, "python" not in word
        else:
            printing = re.search("view|monitor|converged_r|plot", name)
            allowed = bool(name and not printing and re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?|\w+", word))
        if not allowed:
            raise ValueError(
                f"{word[:40]!r} is not allowed; give -ksp_, -pc_ or -mat_ options, with no files or viewers"
            )
    return text


Number = Annotated[float, BeforeValidator(_plain)]
Positive = Annotated[Number, Field(gt=0)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(gt=0, le=MOST_POINTS)]
Span = Annotated[list[Number], BeforeValidator(_plain), AfterValidator(_increasing)]
Expression = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else _plain(value))]
# Python functions and arrays are not stored with a result.
Definition = Annotated[
    Any,
    BeforeValidator(_definition),
    PlainSerializer(lambda value: value if isinstance(value, str | Tabulated) else None, when_used="json"),
]


class Table(BaseModel):
    """A table of settings that refuses unknown keys, and raises InputError."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(type(self), error) from None

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # So nested tables keep their path.


class Sphere(Table):
    center: Annotated[list[Number], BeforeValidator(_plain), Field(min_length=1, max_length=3)]
    radius: Positive


Vertex = Annotated[list[Number], BeforeValidator(_plain), Field(min_length=2, max_length=2)]
FileName = Annotated[str, BeforeValidator(lambda name: os.fspath(name) if isinstance(name, Path) else name)]


class Outline(Table):
    """One shape."""

    box: Annotated[dict[str, Span], Field(min_length=1, max_length=MOST_DIMENSIONS)] | None = None
    ball: Sphere | None = None
    polygon: Annotated[list[Vertex], BeforeValidator(_plain), Field(min_length=3)] | None = None
    file: FileName | None = None

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if sum(shape is not None for shape in (self.box, self.ball, self.polygon, self.file)) != 1:
            raise ValueError("it must have exactly one of box, ball, polygon and file")
        return self


class Domain(Outline):
    periodic: Texts = []
    holes: dict[str, Outline] = {}
    parts: dict[str, str] = {}


class Box(Domain):
    """``Box(x=(0, 1), y=(0, 2))`` names the coordinates, and has the parts x_min, x_max, y_min and y_max."""

    def __init__(self, **spans: Any) -> None:
        others = {key: spans.pop(key) for key in ("periodic", "holes", "parts") if key in spans}
        super().__init__(box=spans, **others)


class Tabulated(Table):
    """A coefficient from a CSV file."""

    file: FileName
    column: str
    coordinates: Texts | None = None


class Points(Table):
    count: Count = 2500
    boundary: Count | None = None
    layout: Literal["even", "grid", "random"] = "even"
    seed: Annotated[Whole, Field(ge=0)] = 0
    density: Expression | None = None

    @model_validator(mode="after")
    def _leave_an_interior(self) -> Self:
        if self.boundary is not None and self.boundary >= self.count:
            raise ValueError("boundary is how many of the points lie on the boundary, so it must be below count")
        return self


class KernelKeys(Table):
    family: Literal["matern", "gaussian"] | None = None
    nu: Annotated[Number, AfterValidator(_half_integer)] | None = None
    lengthscale: Positive | dict[str, Positive] | None = None
    amplitude: Positive | None = None
    nugget: Annotated[Number, Field(ge=0, le=1)] | None = None


class Kernels(KernelKeys):
    """Keys for every unknown, and under ``of`` the tables [kernel.NAME]."""

    of: dict[str, KernelKeys] = {}

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        own = {key: value for key, value in keys.items() if isinstance(value, dict) and key not in cls.model_fields}
        return {key: value for key, value in keys.items() if key not in own} | ({"of": own} if own else {})

    def for_unknown(self, name: str) -> KernelKeys:
        own = self.of[name].model_dump(exclude_none=True) if name in self.of else {}
        return KernelKeys(**(self.model_dump(exclude={"of"}) | own))


class Solver(Table):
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
    petsc: Annotated[str, Field(max_length=2000), AfterValidator(_solver_options)] = ""

    @model_validator(mode="after")
    def _one_pattern(self) -> Self:
        if self.neighbours is not None and self.rho is not None:
            raise ValueError("neighbours and rho are two ways to set the pattern, so give only one")
        return self


class Time(Table):
    end: Positive
    initial: Texts
    step: Positive | None = None
    tolerance: Annotated[Positive, Field(ge=1e-12, lt=1)] | None = None
    scheme: Literal["esdirk4", "crank-nicolson"] = "esdirk4"
    save_every: Positive | None = None
    adapt: bool = False
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 30.0

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.step and self.tolerance:
            raise ValueError("step fixes the step and tolerance adapts it, so give only one")
        if self.end > 1e8 * (self.step or self.end) or self.end > 1e4 * (self.save_every or self.end):
            raise ValueError("it asks for more than the limit of 100,000,000 steps or 10,000 snapshots")
        return self


class Parameter(Table):
    guess: Number
    prior_std: Positive | None = None


class Observations(Table):
    file: FileName
    column: str
    of: str
    noise: Positive | str


class Problem(Table):
    """A problem. Its arguments are the keys of the problem file; tables may be dicts.

    In ``define``, a value may also be a function of the coordinate arrays, or an array of values on an
    even grid over the domain's bounding box.
    """

    unknowns: Texts = Field(min_length=1, max_length=32)
    equations: Texts = Field(min_length=1, max_length=32)
    define: dict[str, Definition] = {}
    domain: Domain
    boundary: dict[str, Texts] = {}
    points: Annotated[Points, BeforeValidator(lambda keys: {"count": keys} if np.isscalar(keys) else keys)] = Field(
        default_factory=Points
    )
    kernel: Kernels = Field(default_factory=Kernels)
    solver: Solver = Field(default_factory=Solver)
    guess: dict[str, Expression] = {}
    exact: dict[str, Expression] = {}
    time: Time | None = None
    parameters: dict[str, Parameter] = Field({}, max_length=100)
    observations: list[Observations] = []

    _folder: Path = PrivateAttr(default_factory=Path)

    @property
    def folder(self) -> Path:
        """What file names are relative to."""
        return self._folder

    def within(self, folder: Path) -> Self:
        self._folder = folder
        return self

    def as_keys(self, mode: str = "python") -> dict[str, Any]:
        """Return the keys of the problem file that states this problem."""
        keys = self.model_dump(mode=mode, exclude_none=True)
        keys["kernel"] |= keys["kernel"].pop("of")
        return keys

    def updated(self, **tables: Any) -> "Problem":
        """Return a copy in which the given keys of the given tables are replaced."""
        keys = self.as_keys()
        for name, value in tables.items():
            value = {"count": value} if name == "points" and np.isscalar(value) else value
            keys[name] = keys.get(name, {}) | value if isinstance(value, dict) and name != "domain" else value
        return Problem(**keys).within(self.folder)
