"""The entries of [define] as syntax trees, and the limits on an expression's size."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from gpmpi.errors import InputError, excerpt
from gpmpi.language.parser import Node, parse_expression

# In an expression with its definitions written out, which can double it at every line; and in all
# the text of a problem.
MOST_TERMS = 100_000
MOST_DEPTH = 100  # Likewise written out. SymPy recurses through every level.


class _Size(NamedTuple):
    terms: int
    depth: int


@contextmanager
def reading(label: str, text: str) -> Iterator[None]:
    """Begin any InputError from the block with the expression's ``label`` and ``text``."""
    place = f"In {label} ({excerpt(text)})" if text else f"In {label}"
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply. Simplify it.") from None


def _names(tree: Node) -> set[str]:
    return {node.text for node in tree.walk() if node.kind == "name"}


def _in_order_of_need(trees: dict[str, Node]) -> list[str]:
    """Return the names of the definitions, each after those that it reads."""
    needs = {}
    for name, tree in trees.items():
        needs[name] = sorted(_names(tree) & trees.keys())
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = excerpt(" -> ".join(reversed(error.args[1])))
        raise InputError(
            f"The definitions {circle} go round in a circle. Give one a value."
        ) from None


class Definitions:
    """``trees`` has each definition after those that it reads. Faults raise InputError."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = texts
        self._text_left = MOST_TERMS
        self._sizes: dict[str, _Size] = {}
        trees = {}
        for name, text in texts.items():
            with reading(f"define.{name}", text):
                trees[name] = self.counted(parse_expression(text))
        self.trees = {name: trees[name] for name in _in_order_of_need(trees)}
        # All sizes first, so that runaway definitions are refused before any algebra.
        for name, tree in self.trees.items():
            with reading(f"define.{name}", texts[name]):
                self._sizes[name] = self.size(tree)

    def counted(self, tree: Node) -> Node:
        """Return the tree, once its terms are counted towards the limit for the whole problem."""
        self._text_left -= sum(1 for _ in tree.walk())
        if self._text_left < 0:
            raise InputError(
                f"the problem's expressions pass the limit of {MOST_TERMS:,} terms. Shorten them."
            )
        return tree

    def size(self, node: Node) -> _Size:
        """Return the size with all definitions written out, which must be within the limits."""
        if node.kind == "name":
            return self._sizes.get(node.text, _Size(1, 1))
        below = [self.size(child) for child in node.children]
        terms = 1 + sum(size.terms for size in below)
        depth = 1 + max((size.depth for size in below), default=0)
        if terms > MOST_TERMS or depth > MOST_DEPTH:
            raise InputError(
                "with its definitions written out it is too large: the limits are "
                f"{MOST_TERMS:,} terms and {MOST_DEPTH} levels of nesting. Simplify it."
            )
        return _Size(terms, depth)

    def names_in(self, tree: Node) -> set[str]:
        """Return the names that a tree reads, itself or through the definitions."""
        names = _names(tree)
        for name, defined in reversed(self.trees.items()):
            if name in names:
                names |= _names(defined)
        return names
