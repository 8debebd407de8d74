"""The tables under [domain]."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from gpmpi.inputs.values import FileName, Number, Positive, Span, Table, Texts, Vertex, plain

MOST_DIMENSIONS = 10
_MOST_MEMBERS = 1000

Place = Annotated[list[Number], BeforeValidator(plain), Field(min_length=3, max_length=3)]


class Sphere(Table):
    """An interval, a disc or a ball, by the length of ``center``."""

    center: Annotated[list[Number], BeforeValidator(plain), Field(min_length=1, max_length=3)]
    radius: Positive


class Tube(Table):
    """A cylinder around the axis from ``start`` to ``end``."""

    start: Place
    end: Place
    radius: Positive

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.start == self.end:
            raise ValueError("start and end are the two ends of its axis, so they must differ")
        return self


class Simple(Table):
    """One shape: a box with a range for each coordinate, a ball, a cylinder, a polygon or a file.

    Or else the points ``inside`` a condition, which a box may bound. With ``smooth`` false, the
    facets of a polygon or a file stay flat.
    """

    box: Annotated[dict[str, Span], Field(min_length=1, max_length=MOST_DIMENSIONS)] | None = None
    ball: Sphere | None = None
    cylinder: Tube | None = None
    polygon: Annotated[list[Vertex], BeforeValidator(plain), Field(min_length=3)] | None = None
    file: FileName | None = None
    inside: str | None = None
    smooth: bool | None = None

    @property
    def members(self) -> dict[str, "Simple"]:
        """Those of its union, by what follows "union" in their keys."""
        return {}

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        bounded = self.inside if self.box is None else self.box
        shapes = (bounded, self.ball, self.cylinder, self.polygon, self.file, self.members or None)
        if sum(shape is not None for shape in shapes) != 1:
            raise ValueError(
                "it must have exactly one of box, ball, cylinder, polygon, file, union and inside, "
                "except that a box may bound inside"
            )
        return self


def _numbered(members: Any) -> Any:
    return (
        {str(k): each for k, each in enumerate(members, 1)}
        if isinstance(members, list | tuple)
        else members
    )


class Outline(Simple):
    """A simple shape, or the ``union`` of a list or a table of them."""

    union: (
        Annotated[dict[str, Simple], BeforeValidator(_numbered), Field(max_length=_MOST_MEMBERS)]
        | None
    ) = None

    @property
    def members(self) -> dict[str, Simple]:
        return {f".{name}": member for name, member in (self.union or {}).items()}


class Domain(Outline):
    """[domain]: the outer shape, less named ``holes``.

    ``periodic`` lists coordinates of a box. ``parts`` names the pieces of the boundary on which a
    condition, such as "x < 0.5", holds. A point is in the first of the ``regions`` that holds it.
    """

    periodic: Texts = Field(default_factory=list)
    holes: dict[str, Outline] = Field(default_factory=dict)
    parts: dict[str, str] = Field(default_factory=dict)
    regions: dict[str, Outline] | None = None


class Box(Domain):
    """A box as the domain, with a (low, high) range for each coordinate.

    ``Box(x=(0, 1), y=(0, 2))`` names the coordinates x and y, and has the parts x_min, x_max, y_min
    and y_max. It also takes ``periodic``, ``holes``, ``parts``, ``regions`` and ``inside``, as
    [domain] does.
    """

    def __init__(self, **spans: Any) -> None:
        keys = ("periodic", "holes", "parts", "regions", "inside")
        others = {key: spans.pop(key) for key in keys if key in spans}
        super().__init__(box=spans, **others)
