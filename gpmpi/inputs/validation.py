"""Pydantic's findings, reworded as one message about the problem file's keys."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from gpmpi.errors import InputError, suggest

_KINDS = {
    "dict_type": "a table",
    "model_type": "a table",
    "list_type": "a list",
    "string_type": "text in quotes",
}


def _tables(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for argument in get_args(annotation) for table in _tables(argument)]


def _known_keys(table: type[BaseModel], path: tuple[int | str, ...]) -> list[str]:
    for step in path:
        if step in table.model_fields:
            table = (_tables(table.model_fields[str(step)].annotation) or [table])[0]
    return [key for key in table.model_fields if key != "of" or "family" not in table.model_fields]


def _dotted(path: tuple[int | str, ...]) -> str:
    """Join the keys, leaving out the names that Pydantic gives to the members of a union."""
    steps = [
        step
        for step in path
        if isinstance(step, int) or not ("[" in step or step.startswith("constrained-"))
    ]
    if steps[:2] == ["kernel", "of"]:
        del steps[1]
    return "".join(
        f"[{step + 1}]" if isinstance(step, int) else f".{step[:40]}" for step in steps
    ).lstrip(".")


def explain(table: type[BaseModel], error: ValidationError) -> InputError:
    """Return the most telling of the findings: a misspelt key comes before the missing one it causes."""
    finding = min(
        error.errors(), key=lambda each: (each["type"] != "extra_forbidden", -len(each["loc"]))
    )
    path, kind = finding["loc"], finding["type"]
    key = _dotted(path) or table.__name__.lower()
    if kind == "extra_forbidden":
        if (
            len(path) > 1
            and path[-1] in table.model_fields
            and path[-1] not in _known_keys(table, path[:-1])
        ):
            return InputError(
                f"Unknown key '{key}'. Move '{path[-1]}' above the first [table] line."
            )
        known = (
            ["file", "column", "coordinates"]
            if path[0] == "define"
            else _known_keys(table, path[:-1])
        )
        return InputError(f"Unknown key '{key}'. {suggest(str(path[-1]), known)}")
    if kind == "missing":
        return InputError(f"The key '{key}' is missing. Add it.")
    reason = finding["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    reason = (
        f"it must be {_KINDS[kind]}" if kind in _KINDS else reason.replace(" after validation", "")
    )
    reason += ', or "learn"' * (
        path[:1] == ("kernel",) and "family" not in path and isinstance(finding["input"], str)
    )
    given = "" if isinstance(finding["input"], dict) else f" = {finding['input']!r:.60}"
    return InputError(f"Cannot use {key}{given}: {reason[0].lower()}{reason[1:]}.")
