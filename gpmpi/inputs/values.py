"""The kinds of value that a key of the problem file may have."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpmpi.inputs.validation import explain

MOST_POINTS = 10**9


def plain(value: Any) -> Any:
    """Turn NumPy's numbers and arrays, and tuples, into Python's numbers and lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _whole(value: Any) -> Any:
    """Let 1e6 be a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else plain(value)


def as_text(value: Any) -> Any:
    """Write a number, or a list, as the expression that stands for it."""
    value = plain(value)
    if isinstance(value, list):
        return f"[{', '.join(str(as_text(item)) for item in value)}]"
    if isinstance(value, float) and not np.isfinite(value):
        raise ValueError("it must be a finite number")
    return repr(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def increasing(span: list[float]) -> list[float]:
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
            allowed = bool(
                name and not printing and re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?|\w+", word)
            )
        if not allowed:
            raise ValueError(
                f"{word[:40]!r} is not allowed; give -ksp_, -pc_ or -mat_ options, with no files or viewers"
            )
    return text


Number = Annotated[float, BeforeValidator(plain)]
Positive = Annotated[Number, Field(gt=0)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(gt=0, le=MOST_POINTS)]
Span = Annotated[list[Number], BeforeValidator(plain), AfterValidator(increasing)]
HalfInteger = Annotated[Number, AfterValidator(_half_integer)]
Learn = Literal["learn"]
Expression = Annotated[str, BeforeValidator(as_text)]
Texts = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else plain(value))
]
Vertex = Annotated[list[Number], BeforeValidator(plain), Field(min_length=2, max_length=2)]
FileName = Annotated[
    str, BeforeValidator(lambda name: os.fspath(name) if isinstance(name, Path) else name)
]


Options = Annotated[str, Field(max_length=2000), AfterValidator(_solver_options)]


class Table(BaseModel):
    """A table of settings that refuses unknown keys, and raises InputError."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(type(self), error) from None

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # So nested tables keep their path.
