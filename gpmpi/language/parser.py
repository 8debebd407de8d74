"""Text to syntax trees. Nothing here, or later, runs the text as Python."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from gpmpi.errors import InputError

MOST_CHARACTERS = 100_000
MOST_NESTING = 40

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>[^\W\d]\w*)"
    r"|(?P<sign>\*\*|<=|>=|==|[-+*/^()\[\],<>=])"
    r"|(?P<other>\S)"
)
_TYPESET = str.maketrans("−–×·", "--**")
_COMPARISONS = ("<", "<=", ">", ">=", "==")


@dataclass(frozen=True)
class Node:
    """``kind`` is number, name, call, vector or an operator; ``text`` holds a number or a name."""

    kind: str
    text: str = ""
    children: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(node.children)


class _Parser:
    """Recursive descent. Sums and products are flat, so only brackets, signs and powers nest."""

    def __init__(self, text: str) -> None:
        if len(text) > MOST_CHARACTERS:
            raise InputError(
                f"it has {len(text):,} characters and the limit is {MOST_CHARACTERS:,}. Shorten it."
            )
        self.tokens = [
            (str(m.lastgroup), m.group(), m.start())
            for m in _TOKEN.finditer(text.translate(_TYPESET))
        ]
        self.tokens.append(("end", "", len(text)))
        self.at = self.depth = 0

    def take(self, *words: str) -> str | None:
        word = self.tokens[self.at][1]
        if word not in words:
            return None
        self.at += 1
        return word

    def fail(self, wanted: str) -> NoReturn:
        kind, word, column = self.tokens[self.at]
        if kind == "other":
            raise InputError(
                f"{word!r} at character {column + 1} is not allowed. "
                "Use numbers, names, + - * / ^, brackets and the built-in functions."
            )
        found = "the end" if kind == "end" else f"{word[:30]!r} at character {column + 1}"
        if wanted != "a value" and (kind in ("name", "number") or word == "("):
            wanted += " or an operator (write products with *)"
        raise InputError(f"expected {wanted}, but found {found}.")

    def expect(self, word: str) -> None:
        if self.take(word) is None:
            self.fail(repr(word) if word else "the end")

    def chain(self, kind: str, operand: Callable[[], Node], inverse: str = "") -> Node:
        children = [operand()]
        while word := self.take(kind, inverse or kind):
            children.append(operand() if word == kind else Node(word, children=(operand(),)))
        return children[0] if len(children) == 1 else Node(kind, children=tuple(children))

    def expression(self) -> Node:
        return self.chain("or", lambda: self.chain("and", self.comparison))

    def comparison(self) -> Node:
        left = self.sum()
        if not (word := self.take(*_COMPARISONS)):
            return left
        node = Node(word, children=(left, self.sum()))
        if self.take(*_COMPARISONS):
            raise InputError("comparisons cannot be chained. Join them with 'and'.")
        return node

    def sum(self) -> Node:
        return self.chain("+", lambda: self.chain("*", self.signed, "/"), "-")

    def signed(self) -> Node:
        self.depth += 1
        if self.depth > MOST_NESTING:
            raise InputError(
                f"it is nested deeper than the limit of {MOST_NESTING} levels. Simplify it."
            )
        if sign := self.take("+", "-"):
            node = Node(sign, children=(self.signed(),))
        else:
            node = self.atom()
            if self.take("^", "**"):
                node = Node("^", children=(node, self.signed()))
        self.depth -= 1
        return node

    def listed(self, closing: str) -> tuple[Node, ...]:
        items = [self.expression()]
        while self.take(","):
            items.append(self.expression())
        self.expect(closing)
        return tuple(items)

    def atom(self) -> Node:
        kind, word, _ = self.tokens[self.at]
        if kind in ("number", "name") and word not in ("and", "or"):
            self.at += 1
            return (
                Node("call", word, self.listed(")"))
                if kind == "name" and self.take("(")
                else Node(kind, word)
            )
        if self.take("["):
            return Node("vector", children=self.listed("]"))
        if not self.take("("):
            self.fail("a value")
        node = self.expression()
        self.expect(")")
        return node


def parse_expression(text: str) -> Node:
    """Return the tree of ``text``. Unary "-" and "/" nodes stand for negation and the reciprocal."""
    parser = _Parser(text)
    node = parser.expression()
    parser.expect("")
    return node


def parse_equation(text: str) -> Node:
    """Return the tree of ``left = right``."""
    parser = _Parser(text)
    left = parser.sum()
    parser.expect("=")
    right = parser.sum()
    parser.expect("")
    return Node("=", children=(left, right))
