"""The snapshots that a run keeps: at the saved times, and enough between them to interpolate."""

from dataclasses import dataclass, field

from gpmpi.results.snapshot import Snapshot

# What the snapshots between the saved times may take of a result, on all ranks.
_MOST_BYTES = 100e6
_MOST_BETWEEN = 5000
_KNOT_ERROR = 1e-7  # Of the sizes. Steps are skipped until one as long as all would have it.
_TOO_SPARSE = 2.0  # Times as many steps, if there was no room for them.
_MOST_SKIPPED = 0.01  # Of the run.


def size_of(snapshot: Snapshot) -> int:
    """Return the bytes of its fields, on all ranks."""
    columns = sum(each.values.shape[1] for each in snapshot.fields)
    return 8 * columns * snapshot.cloud.count


@dataclass
class Archive:
    """Those that are ``saved`` and those ``between``, in a run up to ``end``. Not collective.

    The solution can be interpolated within each of the ``pieces``, which are spans of time.
    """

    end: float
    saved: list[Snapshot] = field(default_factory=list)
    between: list[Snapshot] = field(default_factory=list)
    pieces: list[list[float]] = field(default_factory=list)
    unwritten: int = 0  # Bytes.
    _skipped: float = 0.0  # Steps since the last snapshot, in units of what a knot may stand for.
    _is_closed: bool = False

    def __post_init__(self) -> None:
        self._bytes = sum(map(size_of, self.between))

    @property
    def has_room(self) -> bool:
        return self._bytes < _MOST_BYTES and len(self.between) < _MOST_BETWEEN

    def wants_one_after(self, step: float, error: float) -> bool:
        """Note a step and its share of error, and tell whether its end should be kept."""
        self._skipped += min(max((error / _KNOT_ERROR) ** 0.25, step / self.end / _MOST_SKIPPED), 1)
        return self.has_room and (self._skipped >= 1 / 2 or self._is_closed)

    def add(self, snapshot: Snapshot, is_saved: bool) -> None:
        """Keep a snapshot, as the end of the last piece if that is open and not too far back."""
        assert snapshot.time is not None
        (self.saved if is_saved else self.between).append(snapshot)
        self.unwritten += size_of(snapshot)
        self._bytes += size_of(snapshot) * (not is_saved)
        if self._is_closed or not self.pieces or self._skipped > _TOO_SPARSE:
            if self.pieces and self.pieces[-1][0] == self.pieces[-1][1]:
                self.pieces.pop()
            self.pieces.append([snapshot.time, snapshot.time])
        self.pieces[-1][1] = snapshot.time
        self._skipped = 0.0
        self._is_closed = False

    def close_the_piece(self) -> None:
        """Join no later snapshot to the last one, since the solution may jump or kink."""
        self._is_closed = True
