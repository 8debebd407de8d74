"""The kinds of value that a key of the problem file may have."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpmpi.inputs.validation import explain

MOST_POINTS = 10**9  # Within what a 32-bit index can number.

_OPTION_NAME = re.compile(r"-(ksp|pc|mat|mg|sub)_\w+")
_OPTION_VALUE = re.compile(r"-?[\d.]+(e[-+]?\d+)?|\w+")
_PRINTING_OPTION = re.compile("view|monitor|converged_r|plot")  # Its value could name a file.
_LONGEST_QUOTE = 40  # Characters of an option that a message repeats.


def plain(value: Any) -> Any:
    """Turn NumPy's numbers and arrays, and tuples, into Python's numbers and lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _whole(value: Any) -> Any:
    """Let 1e6 be a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else plain(value)


def as_text(value: Any) -> Any:
    """Write a number, or a list, as the expression that stands for it. Leave anything else."""
    value = plain(value)
    if isinstance(value, list):
        return f"[{', '.join(str(as_text(item)) for item in value)}]"
    if isinstance(value, float) and not np.isfinite(value):
        raise ValueError("it must be a finite number")
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return repr(value) if is_number else value


def listed(value: Any) -> Any:
    """Let one text stand for a list of one."""
    return [value] if isinstance(value, str) else plain(value)


def _file_name(name: Any) -> Any:
    return os.fspath(name) if isinstance(name, Path) else name


def increasing(span: list[float]) -> list[float]:
    """Return the span, or raise ValueError unless it is [low, high] with a finite length."""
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
        if _OPTION_NAME.fullmatch(word):
            name = word
            allowed = "python" not in word
        else:
            takes_value = name != "" and not _PRINTING_OPTION.search(name)
            allowed = takes_value and _OPTION_VALUE.fullmatch(word) is not None
        if not allowed:
            raise ValueError(
                f"{word[:_LONGEST_QUOTE]!r} is not allowed; "
                "give -ksp_, -pc_ or -mat_ options, with no files or viewers"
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
Texts = Annotated[list[str], BeforeValidator(listed)]
Vertex = Annotated[list[Number], BeforeValidator(plain), Field(min_length=2, max_length=2)]
FileName = Annotated[str, BeforeValidator(_file_name)]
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

    # Pydantic then validates nested tables itself, so that a finding keeps its whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]
