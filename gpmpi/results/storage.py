"""Results in HDF5, written in parallel and read on any number of ranks.

docs/results.md gives the format.
"""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from mpi4py import MPI

from gpmpi import __version__
from gpmpi.errors import InputError, explained
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.model.reading import read_model
from gpmpi.parallel.collective import Comm, anywhere, together
from gpmpi.parallel.launch import world
from gpmpi.progress import logger
from gpmpi.results.claims import NO_SPACE, Claim, PathLike, claimed
from gpmpi.results.groups import Content, contents, fill, lay_out
from gpmpi.results.snapshot import Comparison, Snapshot
from gpmpi.results.solution import Solution
from gpmpi.spatial.cloud import Cloud, Metric

FORMAT_VERSION = 2
MAPPED_FROM = 32_000_000  # Bytes.
_LIBRARIES = ("numpy", "scipy", "numba", "sympy", "mpi4py", "petsc4py", "h5py")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Bytes, within which a result names its format. In any HDF5 file they hold next to no values.
_HEAD = 2100


def _replaceable(path: Path) -> bool:
    """Tell whether a file is a result, or what is left of one that was cut short."""
    with path.open("rb") as stream:
        head = stream.read(_HEAD)
        try:
            with h5py.File(stream) as file:
                return bool(file.attrs.get("format") == "gpmpi")
        except (OSError, KeyError):
            begins_as_hdf5 = _SIGNATURE.startswith(head[: len(_SIGNATURE)])
            return begins_as_hdf5 and (len(head) < _HEAD or b"gpmpi" in head)


def check_target(comm: Comm, path: PathLike) -> None:
    """Raise InputError if ``path`` holds anything but a result. Collective.

    Also raise it if there are several ranks and h5py cannot write in parallel.
    """
    with together(comm), explained("write", path, "Choose another path for the result."):
        if comm.size > 1 and not h5py.get_config().mpi:
            raise InputError(
                "This h5py was built without MPI, so it cannot write in parallel. "
                "Install one with it."
            )
        target = Path(path)
        if comm.rank == 0 and target.exists() and not (target.is_file() and _replaceable(target)):
            raise InputError(
                f"{path} exists and is not a gpmpi result, so it is kept. Choose another path."
            )


class _PatientFile(io.FileIO):
    """Keeps the first failure to write, for ``check`` to raise.

    HDF5 cannot close a file after such a failure, and then crashes.
    """

    _failure: OSError | None = None

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error

    def write(self, content: Any) -> int:
        left = whole = memoryview(content).cast("B")
        with self._noting():
            while left:
                left = left[super().write(left) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._noting():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


def _groups(solution: Solution) -> dict[str, list[Snapshot]]:
    """Return everything that is stored as snapshots are, by the name of its group."""
    groups = {
        "snapshots": list(solution.snapshots),
        "between": list(solution.between),
        "draws": list(solution.draws),
        "comparisons": [each.snapshot for each in solution.comparisons],
    }
    return {name: snapshots for name, snapshots in groups.items() if snapshots}


def _texts(solution: Solution) -> dict[str, Any]:
    versions = {
        "gpmpi": __version__,
        "mpi": MPI.get_vendor(),
        **{name: version(name) for name in _LIBRARIES},
    }
    return {
        "problem": solution.problem.as_keys("json"),
        "summary": solution.summary,
        "versions": versions,
    }


def _attach(file: h5py.File, model: Model) -> None:
    """Store the problem's input files and arrays, so that the result stands alone."""
    for k, (name, content) in enumerate(model.files.contents.items()):
        dataset = file.create_dataset(f"files/{k}", data=np.frombuffer(content, np.uint8))
        dataset.attrs["name"] = name
    for k, (name, array) in enumerate(model.problem.arrays.items()):
        dataset = file.create_dataset(f"arrays/{k}", data=array)
        dataset.attrs["name"] = name


def _reserve(scratch: Path, solution: Solution, with_inputs: bool) -> None:
    """Write all but the arrays over the points, and reserve their space: little can fail after."""
    with _PatientFile(scratch, "w+") as stream:
        with h5py.File(stream, "w") as file:
            number = 1 if solution.model.is_plain else FORMAT_VERSION
            file.attrs.update(format="gpmpi", format_version=number)
            for name, value in _texts(solution).items():
                file[name] = np.bytes_(json.dumps(value))
            if with_inputs:
                _attach(file, solution.model)
            for name, snapshots in _groups(solution).items():
                stream.check()
                lay_out(file.create_group(name), snapshots, solution.model.unknowns)
            for k, comparison in enumerate(solution.comparisons):
                file[f"comparisons/{k}"].attrs["share"] = comparison.share
        stream.check()
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(stream.fileno(), 0, scratch.stat().st_size)


def write(solution: Solution, claim: Claim, path: Path, with_inputs: bool = True) -> None:
    """Write the claimed result, or a file that belongs with it, to ``path``. Collective.

    Without ``with_inputs`` it leaves out the problem's files and arrays.
    """
    comm = solution.comm
    check_target(comm, path)
    with claim.replacing(path) as scratch:
        with together(comm), explained("write", path, NO_SPACE):
            if comm.rank == 0:
                _reserve(scratch, solution, with_inputs)
        options = {"driver": "mpio", "comm": comm} if comm.size > 1 else {"locking": False}
        with (
            h5py.File(scratch, "r+", **options) as file,
            together(comm),
            explained("write", path, NO_SPACE),
        ):
            for name, snapshots in _groups(solution).items():
                fill(file[name], snapshots)


def save(solution: Solution, path: PathLike) -> None:
    """Write a solution to one HDF5 file, which ``load`` reads on any number of ranks. Collective.

    The file holds the problem and its input files too, but not Python functions. An earlier result
    at ``path`` stays until the new one is whole. All ranks must see the same file at ``path``.

    Raises:
        InputError: On every rank, if ``path`` holds something other than a result, if another run
            is writing it, or if it cannot be written.
    """
    with claimed(solution.comm, path) as claim:
        write(solution, claim, claim.path)


@contextmanager
def _opened(comm: Comm, path: PathLike) -> Iterator[tuple[h5py.File, BinaryIO]]:
    """Yield a result's file to a block that does not communicate. Collective.

    It is opened as a stream: given a path, HDF5 refuses a file that this process has open with
    other settings.
    """
    remedy = "Check the path, or run the problem again."
    foreign = InputError(f"{path} is not a gpmpi result. Give the .h5 file that gpmpi run wrote.")
    with together(comm), explained("read", path, remedy), Path(path).open("rb") as stream:
        if not _SIGNATURE.startswith(stream.read(len(_SIGNATURE))):
            raise foreign
        try:
            with h5py.File(stream) as file:
                if file.attrs.get("format") != "gpmpi":
                    raise foreign
                found = file.attrs["format_version"]
                if found > FORMAT_VERSION:
                    raise InputError(
                        f"{path} has format {found}, and this gpmpi reads up to {FORMAT_VERSION}. "
                        "Upgrade it."
                    )
                yield file, stream
        except KeyError as error:  # A part is missing, so it is reported as damaged.
            raise OSError from error


def _with_clouds(comm: Comm, model: Model, found: list[Content]) -> list[Snapshot]:
    """Each shares the cloud of the one before, if their points are the same. Collective."""
    snapshots: list[Snapshot] = []
    last = None
    for places, fields, time, state in found:
        moved = last is None or (
            places is not last
            and anywhere(comm, not np.array_equal(last.coordinates, places.coordinates))
        )
        if moved:
            metric = Metric(*places.frame, model.region.barrier, model.region.zones.of)
            cloud = Cloud(comm, metric, places.coordinates, zones=places.zones)
        snapshots.append(Snapshot(cloud, fields, time, state))
        last = places
    return snapshots


def read_snapshots(
    comm: Comm, path: PathLike, model: Model, groups: tuple[str, ...] = ("snapshots", "between")
) -> list[list[Snapshot]]:
    """Read this rank's share of the snapshots in each of these ``groups``. Collective.

    Those of a large file are mapped, so that only what is used takes memory.
    """
    with _opened(comm, path) as (file, stream):
        is_large = os.fstat(stream.fileno()).st_size > MAPPED_FROM
        mapped = np.memmap(stream, mode="c") if is_large else None
        found = [contents(comm, file.get(name), mapped) for name in groups]
    return [_with_clouds(comm, model, each) for each in found]


def _attached(file: h5py.File, group: str) -> dict[str, Any]:
    """Return by name the arrays that ``_attach`` stored in a group."""
    return {dataset.attrs["name"]: dataset[()] for dataset in file.get(group, {}).values()}


def read(comm: Comm, path: PathLike) -> Solution:
    """Do as ``load`` does, but without the warning for a partial result. Collective."""
    with _opened(comm, path) as (file, _):
        keys = json.loads(file["problem"][()])
        summary = json.loads(file["summary"][()])
        files = {name: content.tobytes() for name, content in _attached(file, "files").items()}
        keys["define"] |= _attached(file, "arrays")
        model = read_model(Problem(**keys), files, plain=file.attrs["format_version"] == 1)
        shares = [float(group.attrs["share"]) for group in file.get("comparisons", {}).values()]
        if not len(file["snapshots"]):
            raise OSError  # It is reported as damaged.
    groups = ("snapshots", "between", "draws", "comparisons")
    snapshots, between, draws, coarser = read_snapshots(comm, path, model, groups)
    comparisons = list(map(Comparison, coarser, shares))
    return Solution(comm, model, snapshots, summary, comparisons, between, draws)


def load(path: PathLike, comm: Comm | None = None) -> Solution:
    """Read a result or a checkpoint, whatever number of ranks wrote it. Collective.

    Each rank of ``comm`` (by default the world) gets its share of the points. A partial result is
    read too, with a warning; ``Solution.partial`` says what it lacks.

    Raises:
        InputError: On every rank, if the file cannot be read, is damaged, is no result, or has a
            later format than this version reads.
    """
    solution = read(world(comm), path)
    if solution.partial and solution.comm.rank == 0:
        logger.warning(f"warning: {path} is partial: {solution.partial}.")
    return solution
