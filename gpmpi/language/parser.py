"""Text to syntax trees. Nothing here, or later, runs the text as Python."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from gpmpi.errors import InputError

MOST_CHARACTERS = 100_000  # Bounds the time that one expression can take to read.
MOST_NESTING = 40  # Each level takes a dozen of Python's frames, of which there are 1000.
_LONGEST_QUOTE = 30  # Characters of a token that a message repeats.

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
    """A syntax tree.

    ``kind`` is number, name, call, vector, "[]" or an operator; ``text`` holds a number or a name.
    """

    kind: str
    text: str = ""
    children: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, without recursion."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(node.children)


class _Token(NamedTuple):
    kind: str  # The name of a group of _TOKEN, or "end".
    word: str
    column: int


class _Parser:
    """Recursive descent. Sums and products are flat, so only brackets, signs and powers nest."""

    def __init__(self, text: str) -> None:
        if len(text) > MOST_CHARACTERS:
            raise InputError(
                f"it has {len(text):,} characters and the limit is {MOST_CHARACTERS:,}. Shorten it."
            )
        self.tokens = [
            _Token(str(match.lastgroup), match.group(), match.start())
            for match in _TOKEN.finditer(text.translate(_TYPESET))
        ]
        self.tokens.append(_Token("end", "", len(text)))
        self.at = 0
        self.depth = 0

    def take(self, *words: str) -> str | None:
        """Pass the next token and return it, if it is one of these words."""
        word = self.tokens[self.at].word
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
        found = (
            "the end" if kind == "end" else f"{word[:_LONGEST_QUOTE]!r} at character {column + 1}"
        )
        if wanted != "a value" and (kind in ("name", "number") or word == "("):
            wanted += " or an operator (write products with *)"
        raise InputError(f"expected {wanted}, but found {found}.")

    def expect(self, word: str) -> None:
        if self.take(word) is None:
            self.fail(repr(word) if word else "the end")

    def chain(self, kind: str, operand: Callable[[], Node], inverse: str = "") -> Node:
        """Read operands joined by ``kind``. One after ``inverse`` is wrapped in a node of that
        kind.
        """
        children = [operand()]
        while word := self.take(kind, inverse or kind):
            children.append(operand() if word == kind else Node(word, children=(operand(),)))
        return children[0] if len(children) == 1 else Node(kind, children=tuple(children))

    def expression(self) -> Node:
        return self.chain("or", self.conjunction)

    def conjunction(self) -> Node:
        return self.chain("and", self.comparison)

    def comparison(self) -> Node:
        left = self.sum()
        word = self.take(*_COMPARISONS)
        if word is None:
            return left
        node = Node(word, children=(left, self.sum()))
        if self.take(*_COMPARISONS):
            raise InputError("comparisons cannot be chained. Join them with 'and'.")
        return node

    def sum(self) -> Node:
        return self.chain("+", self.product, inverse="-")

    def product(self) -> Node:
        return self.chain("*", self.signed, inverse="/")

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
            while self.take("["):
                node = Node("[]", children=(node, *self.listed("]")))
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
            if kind == "name" and self.take("("):
                return Node("call", word, self.listed(")"))
            return Node(kind, word)
        if self.take("["):
            return Node("vector", children=self.listed("]"))
        if not self.take("("):
            self.fail("a value")
        node = self.expression()
        self.expect(")")
        return node


def parse_expression(text: str) -> Node:
    """Return the tree of ``text``, or raise InputError saying where it goes wrong.

    Unary "-" and "/" nodes stand for negation and the reciprocal.
    """
    parser = _Parser(text)
    node = parser.expression()
    parser.expect("")
    return node


def parse_equation(text: str) -> Node:
    """Return the tree of ``left = right``, or raise InputError saying where it goes wrong."""
    parser = _Parser(text)
    left = parser.sum()
    parser.expect("=")
    right = parser.sum()
    parser.expect("")
    return Node("=", children=(left, right))
