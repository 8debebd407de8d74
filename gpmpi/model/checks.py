"""Refusals that several tables of a problem share. Not collective."""

from collections.abc import Iterable

from sympy import Expr

from gpmpi.errors import InputError, suggest
from gpmpi.language.definitions import reading
from gpmpi.language.symbols import symbols_in


def refuse_unknown_keys(table: str, keys: Iterable[str], known: Iterable[str], kind: str) -> None:
    """Raise InputError at the first key that is not ``known``; ``kind`` says what those are."""
    known = list(known)
    for key in keys:
        if key not in known:
            raise InputError(
                f"Unknown key '{table}.{key}': it is not {kind}. {suggest(key, known)}"
            )


def refuse_normals(label: str, text: str, expressions: list[Expr]) -> None:
    """Raise InputError if expressions read from ``text`` have a meaning only on the boundary."""
    with reading(label, text):
        if any(symbol.name.startswith("normal:") for symbol in symbols_in(expressions)):
            raise InputError(
                "dn() and the normal have a meaning only in [boundary]. Use diff() here."
            )
