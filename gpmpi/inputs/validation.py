"""Pydantic's findings, reworded as one message about the problem file's keys."""

from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel, ValidationError

from gpmpi.errors import InputError, suggest

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

type _Location = tuple[int | str, ...]  # The keys, and places in lists, that lead to a value.

# Characters that a message repeats, so that it stays readable whatever was given.
_LONGEST_KEY = 40
_LONGEST_VALUE = 60
_KINDS = {
    "dict_type": "a table",
    "model_type": "a table",
    "list_type": "a list",
    "string_type": "text in quotes",
}


def _tables(annotation: Any) -> list[type[BaseModel]]:
    """Return the tables that a type mentions, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for argument in get_args(annotation) for table in _tables(argument)]


def _known_keys(table: type[BaseModel], path: _Location) -> list[str]:
    """Return the keys that a user may write in the table at the end of the path."""
    for step in path:
        field = table.model_fields.get(str(step))
        inner = _tables(field.annotation) if field else []
        if inner:
            table = inner[0]
    keys = list(table.model_fields)
    if "family" in keys and "of" in keys:
        keys.remove("of")  # It is where [kernel.NAME] is kept, and is never typed.
    return keys


def _dotted(path: _Location) -> str:
    """Join the keys, leaving out the names that Pydantic gives to the members of a union."""
    steps = [
        step
        for step in path
        if isinstance(step, int) or not ("[" in step or step.startswith("constrained-"))
    ]
    if steps[:2] == ["kernel", "of"]:
        del steps[1]
    texts = [
        f"[{step + 1}]" if isinstance(step, int) else f".{step[:_LONGEST_KEY]}" for step in steps
    ]
    return "".join(texts).lstrip(".")


def _unknown_key_advice(table: type[BaseModel], path: _Location) -> str:
    name = path[-1]
    known = _known_keys(table, path[:-1])
    if len(path) > 1 and name in table.model_fields and name not in known:
        return f"Move '{name}' above the first [table] line."
    if path[0] == "define":
        known = ["file", "column", "coordinates"]  # A definition's type does not show its table.
    return suggest(str(name), known)


def _hint(path: _Location) -> str:
    """Return a further sentence for the keys that are most often mistaken."""
    if path[:1] == ("observations",) and "noise" in path:
        return ' Give a standard deviation, the name of a column of them, or "learn".'
    if path[:1] == ("parameters",) and len(path) == 2:
        return f" Write {path[1]} = {{ guess = 1.0 }}."
    return ""


def _reason(finding: "ErrorDetails") -> str:
    """Return why a value was refused, as a clause such as "it must be a list"."""
    if finding["type"] in _KINDS:
        reason = f"it must be {_KINDS[finding['type']]}"
    else:
        reason = finding["msg"].removeprefix("Value error, ")
        reason = reason.replace("Input should", "it must").replace(" after validation", "")
    path = finding["loc"]
    learnable = path[:1] == ("kernel",) and "family" not in path
    if learnable and isinstance(finding["input"], str):
        reason += ', or "learn"'
    return reason[0].lower() + reason[1:]


def explain(table: type[BaseModel], error: ValidationError) -> InputError:
    """Return the most telling of the findings about ``table``, as an error to raise.

    A misspelt key comes before the missing one that it causes, and a deep key before a shallow one.
    """
    finding = min(
        error.errors(), key=lambda each: (each["type"] != "extra_forbidden", -len(each["loc"]))
    )
    key = _dotted(finding["loc"]) or table.__name__.lower()
    if finding["type"] == "extra_forbidden":
        return InputError(f"Unknown key '{key}'. {_unknown_key_advice(table, finding['loc'])}")
    if finding["type"] == "missing":
        return InputError(f"The key '{key}' is missing. Add it.{_hint(finding['loc'])}")
    value = finding["input"]
    given = "" if isinstance(value, dict) else f" = {repr(value)[:_LONGEST_VALUE]}"
    return InputError(f"Cannot use {key}{given}: {_reason(finding)}.{_hint(finding['loc'])}")
