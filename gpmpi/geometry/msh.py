"""Reading Gmsh's MSH files: formats 2.2, 4.1 and 4.2, text or binary (its manual gives them)."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import jit
from gpmpi.errors import InputError

# For each shape, Gmsh's element types with their numbers of nodes: the complete ones by order, then
# the incomplete.
_TYPES = {
    "point": {15: 1},
    "line": {1: 2, 8: 3, 26: 4, 27: 5, 28: 6},
    "triangle": {2: 3, 9: 6, 21: 10, 23: 15, 25: 21} | {20: 9, 22: 12, 24: 15},
    "quadrangle": {3: 4, 10: 9, 36: 16, 37: 25, 38: 36} | {16: 8, 39: 12, 40: 16, 41: 20},
    "tetrahedron": {4: 4, 11: 10, 29: 20, 30: 35, 31: 56} | {137: 16, 32: 22, 33: 28},
    "hexahedron": {5: 8, 12: 27, 92: 64, 93: 125, 94: 216} | {17: 20, 99: 32, 100: 44, 101: 56},
    "prism": {6: 6, 13: 18, 90: 40, 91: 75, 106: 126} | {18: 15, 111: 24, 112: 33, 113: 42},
    "pyramid": {7: 5, 14: 14, 118: 30, 119: 55, 120: 91} | {19: 13, 125: 21, 126: 29, 127: 37},
}
_HIGHEST_ORDER = 5
_SHAPE = {kind: shape for shape, kinds in _TYPES.items() for kind in kinds}
_NODE_COUNT = {kind: count for kinds in _TYPES.values() for kind, count in kinds.items()}
_DIMENSION = {"point": 0, "line": 1, "triangle": 2, "quadrangle": 2}  # The others are solids.
_HEADING = re.compile(rb"\$(\w+)[ \t\r]*\n")
_GROUP_NAME = re.compile(r'(\d+)\s+(-?\d+)\s+"(.+)"')
_CUT_SHORT = "a section is shorter than it says"
_LONGEST_CAUSE = 100  # Characters. NumPy's errors may quote much of a damaged file.

type Key = tuple[int, int]  # The dimension and tag of an entity or a physical group.


class Block(NamedTuple):
    """Elements of one type. A row of ``nodes`` lists the corners, then any of higher order."""

    kind: int  # Gmsh's number for the type.
    nodes: Ints
    groups: tuple[int, ...]  # The physical groups that all of them are in.
    # Whether the file says that they lie between two entities of the next dimension.
    interior: bool = False

    @property
    def shape(self) -> str:
        return _SHAPE[self.kind]

    @property
    def order(self) -> int:
        kinds = list(_TYPES[self.shape])
        place = kinds.index(self.kind)
        return place + 1 if place < _HIGHEST_ORDER else _HIGHEST_ORDER + 1 + place - len(kinds)

    @property
    def dimension(self) -> int:
        return _DIMENSION.get(self.shape, 3)


class Mesh(NamedTuple):
    """The nodes as ``points``, shape (nodes, 3), whose rows the blocks list, and the groups' names.

    ``partial`` marks one file of a mesh that is split over several.
    """

    points: Floats
    blocks: list[Block]
    names: dict[Key, str]
    partial: bool


class _Numbers:
    """The numbers of one section, taken in turn. A ``kind`` is "int", "size" or "double"."""

    def __init__(self, body: bytes, dtypes: dict[str, str] | None) -> None:
        self._dtypes = dtypes
        self._data = np.frombuffer(body, np.uint8) if dtypes else np.fromstring(body, sep=" ")
        self._position = 0

    def take(self, kind: str, count: int) -> NDArray[Any]:
        width = np.dtype(self._dtypes[kind]).itemsize if self._dtypes else 1
        end = self._position + count * width
        if not self._position <= end <= len(self._data):
            raise ValueError(_CUT_SHORT)
        values = self._data[self._position : end]
        self._position = end
        if self._dtypes:
            values = values.view(self._dtypes[kind])
        return values.astype(float if kind == "double" else np.int64)

    def one(self, kind: str) -> int:
        return int(self.take(kind, 1)[0])

    def tags(self) -> list[int]:
        """Take a count and so many tags, without the signs that give their orientation."""
        return np.abs(self.take("int", self.one("size"))).tolist()


def _sections(content: bytes) -> Iterator[tuple[str, bytes]]:
    position = 0
    while heading := _HEADING.search(content, position):
        name = heading[1].decode()
        end = content.find(b"$End" + heading[1], heading.end())
        if end < 0:
            raise ValueError(f"its section ${name} has no end")
        yield name, content[heading.end() : end]
        position = end + 1


def _node_count(kind: int) -> int:
    if kind not in _NODE_COUNT:
        raise ValueError(
            f"it has elements of type {kind}, and only the usual shapes up to order 5 are read"
        )
    return _NODE_COUNT[kind]


@dataclass
class _Reader:
    """Gathers a file's sections. ``dtypes`` says how a binary file stores each kind of number."""

    dtypes: dict[str, str] | None
    tags: list[Ints] = field(default_factory=list)
    points: list[Floats] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    partitions: set[int] = field(default_factory=set)  # Those that the file has elements of.
    partitioned: bool = False

    def read(self, section: str, body: bytes) -> None:
        raise NotImplementedError


@dataclass
class _Format4(_Reader):
    lists_embedded: bool = False  # From 4.2 an entity ends with those that are embedded in it.
    groups: dict[Key, tuple[int, ...]] = field(default_factory=dict)
    bounded: Counter[Key] = field(default_factory=Counter)  # How many entities each one bounds.
    # The entity that a partition's entity is a piece of, and the partitions that it lies in.
    parents: dict[Key, Key] = field(default_factory=dict)
    owners: dict[Key, list[int]] = field(default_factory=dict)
    ghosts: set[int] = field(default_factory=set)

    def read(self, section: str, body: bytes) -> None:
        readers = {
            "Entities": self._entities,
            "PartitionedEntities": self._partitioned_entities,
            "Nodes": self._nodes,
            "Elements": self._elements,
        }
        if section in readers:
            readers[section](_Numbers(body, self.dtypes))

    def _entity(self, numbers: _Numbers, key: Key) -> list[int]:
        """Note an entity's groups, and return the tags of the entities that bound it."""
        is_point = key[0] == 0
        numbers.take("double", 3 if is_point else 6)  # Its place, or its bounding box.
        self.groups[key] = tuple(numbers.tags())
        if is_point:
            return []
        boundary = numbers.tags()
        if self.lists_embedded:
            numbers.take("int", 2 * numbers.one("size"))  # A dimension and a tag for each.
        return boundary

    def _entities(self, numbers: _Numbers) -> None:
        self.bounded.clear()
        for dimension, count in enumerate(numbers.take("size", 4).tolist()):
            for _ in range(count):
                boundary = self._entity(numbers, (dimension, numbers.one("int")))
                self.bounded.update((dimension - 1, tag) for tag in set(boundary))

    def _partitioned_entities(self, numbers: _Numbers) -> None:
        self.partitioned = numbers.one("size") > 1
        tags_and_partitions = numbers.take("int", 2 * numbers.one("size"))
        self.ghosts = set(tags_and_partitions[::2].tolist())
        for dimension, count in enumerate(numbers.take("size", 4).tolist()):
            for _ in range(count):
                tag, parent_dimension, parent_tag = numbers.take("int", 3).tolist()
                self.parents[dimension, tag] = (parent_dimension, parent_tag)
                self.owners[dimension, tag] = numbers.tags()
                self._entity(numbers, (dimension, tag))

    def _nodes(self, numbers: _Numbers) -> None:
        for _ in range(numbers.take("size", 4)[0]):
            dimension, _, parametric = numbers.take("int", 3).tolist()
            count = numbers.one("size")
            width = 3 + (dimension if parametric else 0)
            self.tags.append(numbers.take("size", count))
            self.points.append(numbers.take("double", count * width).reshape(count, width)[:, :3])

    def _elements(self, numbers: _Numbers) -> None:
        for _ in range(numbers.take("size", 4)[0]):
            dimension, tag, kind = numbers.take("int", 3).tolist()
            count = numbers.one("size")
            width = 1 + _node_count(kind)
            nodes = numbers.take("size", count * width).reshape(count, width)[:, 1:]
            key = (dimension, tag)
            parent = self.parents.get(key, key)
            is_ghost = tag in self.ghosts and key not in self.groups
            # Where partitions meet, Gmsh makes entities of lower dimension that carry their
            # parent's groups.
            if parent[0] == dimension and not is_ghost:
                interior = self.bounded[parent] > 1
                self.blocks.append(Block(kind, nodes, self.groups.get(key, ()), interior))
                self.partitions.update(self.owners.get(key, []))


@jit
def _node_starts(words: Ints, count: int, dimension_at: int, lengths: Ints) -> Ints:
    """Return where each parametric node starts, up to the first bad one.

    Its length goes by its entity's dimension, which is its word number ``dimension_at``.
    """
    starts = np.empty(count, np.int64)
    position = 0
    for node in range(count):
        if position + dimension_at >= len(words):
            return starts[:node]
        dimension = words[position + dimension_at]
        if not 0 <= dimension < len(lengths):
            return starts[:node]
        starts[node] = position
        position += lengths[dimension]
    return starts


@jit
def _element_records(words: Ints, count: int, node_counts: Ints, binary: bool) -> Ints:
    """Return each element's type, where its tags start, and their count, up to the first bad one.

    In text an element is (number, type, tag count, tags, nodes). In binary a run of elements has
    the heading (type, length of the run, tag count), and each is (number, tags, nodes).
    """
    records = np.empty((count, 3), np.int64)
    position = 0
    element = 0
    while element < count and position + 3 <= len(words):
        kind = words[position if binary else position + 1]
        run = words[position + 1] if binary else 1
        tag_count = words[position + 2]
        position += 3
        if not 0 <= tag_count < len(words):
            break
        for _ in range(min(run, count - element)):
            position += 1 if binary else 0
            records[element, 0] = kind
            records[element, 1] = position
            records[element, 2] = tag_count
            element += 1
            if not 0 <= kind < len(node_counts) or node_counts[kind] == 0:
                return records[:element]
            position += tag_count + node_counts[kind]
    return records[:element]


class _Format2(_Reader):
    def read(self, section: str, body: bytes) -> None:
        if section not in ("Nodes", "ParametricNodes", "Elements"):
            return
        heading, _, body = (body if self.dtypes else body.lstrip()).partition(b"\n")
        count = int(heading)
        if self.dtypes:
            words = np.frombuffer(body, self.dtypes["int"], len(body) // 4)
        else:
            words = np.fromstring(body, sep=" ")
        if not 0 <= count <= len(words):
            raise ValueError(_CUT_SHORT)
        if section == "Elements":
            self._elements(words.astype(np.int64), count)
        else:
            self._nodes(words, count, parametric=section == "ParametricNodes")

    def _nodes(self, words: NDArray[Any], count: int, parametric: bool) -> None:
        """A node is (tag, x, y, z).

        A parametric one also has its entity's dimension and tag, and up to two parameters.
        """
        double = 2 if self.dtypes else 1  # In words.
        length = 1 + 3 * double
        starts = np.arange(count) * length
        if parametric:
            lengths = length + 2 + double * np.array([0, 1, 2, 0])
            starts = _node_starts(words.astype(np.int64), count, length, lengths)
        if len(starts) < count:
            raise ValueError(_CUT_SHORT)
        coordinates = words[starts[:, None] + np.arange(1, length)]
        self.tags.append(words[starts].astype(np.int64))
        if self.dtypes:
            coordinates = coordinates.view(self.dtypes["double"]).astype(float)
        self.points.append(coordinates)

    def _elements(self, words: Ints, count: int) -> None:
        """The tags are (group, entity, number of partitions, partition, ...).

        An element is repeated for each group that it is in.
        """
        node_counts = np.array([_NODE_COUNT.get(kind, 0) for kind in range(max(_NODE_COUNT) + 1)])
        kinds, starts, tag_counts = _element_records(words, count, node_counts, bool(self.dtypes)).T
        groups = np.where(tag_counts > 0, np.abs(words[starts]), 0)
        for kind in np.unique(kinds).tolist():
            columns = np.arange(_node_count(kind))
            for group in np.unique(groups[kinds == kind]).tolist():
                first_nodes = (starts + tag_counts)[(kinds == kind) & (groups == group)]
                nodes = words[first_nodes[:, None] + columns]
                self.blocks.append(Block(kind, nodes, (group,) if group else ()))
        if len(kinds) < count:
            raise ValueError(_CUT_SHORT)
        partitioned = starts[tag_counts > 3]
        self.partitions |= set(np.unique(words[partitioned + 3]).tolist()) - {0}
        # The format does not count partitions. A number beyond 1, or an element in two, shows that
        # there are several.
        self.partitioned = bool((words[partitioned[:, None] + [2, 3]] > 1).any())


def _reader(body: bytes) -> _Reader:
    """Return the reader that the section $MeshFormat calls for."""
    line, _, one = body.lstrip().partition(b"\n")
    version, binary, size = line.split()
    dtypes = None
    if int(binary):
        order = "<" if one.startswith(b"\x01") else ">"
        dtypes = {"int": f"{order}i4", "size": f"{order}u{int(size)}", "double": f"{order}f8"}
    if 2 <= float(version) < 3:
        return _Format2(dtypes)
    if float(version) in (4.1, 4.2):
        return _Format4(dtypes, lists_embedded=float(version) == 4.2)
    raise ValueError(f"it has format {float(version):.1f}")


def _mesh(content: bytes) -> Mesh:
    sections = list(_sections(content))
    formats = [body for section, body in sections if section == "MeshFormat"]
    if not formats:
        raise ValueError("it has no section $MeshFormat")
    reader = _reader(formats[0])
    names = {}
    for section, body in sections:
        reader.read(section, body)
        if section == "PhysicalNames":
            for dimension, tag, name in _GROUP_NAME.findall(body.decode(errors="replace")):
                names[int(dimension), abs(int(tag))] = name
    blocks = [block for block in reader.blocks if len(block.nodes)]
    if not blocks or not reader.tags:
        raise ValueError("it has no elements")
    tags, first = np.unique(np.concatenate(reader.tags), return_index=True)
    for k, block in enumerate(blocks):
        rows = np.searchsorted(tags, block.nodes).clip(max=len(tags) - 1)
        if (tags[rows] != block.nodes).any():
            raise ValueError("an element has a node that the file does not list")
        blocks[k] = block._replace(nodes=rows)
    partial = reader.partitioned and len(reader.partitions) == 1
    return Mesh(np.concatenate(reader.points)[first], blocks, names, partial)


def read_msh(name: str, content: bytes) -> Mesh:
    """Return the nodes, elements and physical groups of a file, passing over its other sections.

    Raises InputError if it is damaged or in another format.
    """
    try:
        with np.errstate(invalid="ignore"):  # A damaged file may have NaN for a tag.
            return _mesh(content)
    except (ValueError, IndexError, TypeError) as error:
        cause = _CUT_SHORT if isinstance(error, IndexError) else str(error)[:_LONGEST_CAUSE]
        raise InputError(
            f"{name} cannot be read as a Gmsh mesh: {cause}. "
            "Check that it is whole, or mesh it and save it again in format 4.1 or 2.2."
        ) from None
