"""Results in HDF5, written in parallel and read on any number of ranks.

docs/results.md gives the format.
"""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from mpi4py import MPI

from gpmpi import __version__
from gpmpi.errors import InputError, explained
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.model.reading import read_model
from gpmpi.parallel.collective import Comm, anywhere, share, together
from gpmpi.parallel.launch import world
from gpmpi.progress import logger
from gpmpi.results.claims import NO_SPACE, Claim, PathLike, claimed
from gpmpi.results.snapshot import Comparison, Snapshot
from gpmpi.results.solution import Solution
from gpmpi.spatial.cloud import Cloud, Metric

FORMAT_VERSION = 2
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


def _arrays(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Return the arrays with a row for each point, by their paths in a snapshot's group."""
    arrays: dict[str, np.ndarray] = {"points": snapshot.cloud.coordinates}
    if snapshot.cloud.zones is not None:
        arrays["zones"] = snapshot.cloud.zones
    if snapshot.state is not None:
        arrays["state"] = snapshot.state
    for k, field in enumerate(snapshot.fields):
        own = {"z": field.values, "weights": field.weights, "samples": field.samples}
        arrays |= {f"fields/{k}/{name}": array for name, array in own.items() if array is not None}
    return arrays


def _lay_out(group: h5py.Group, snapshot: Snapshot, names: list[str]) -> None:
    """Give a snapshot's group its attributes, and its datasets their space but no values."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    for name, array in _arrays(snapshot).items():
        shape = (snapshot.cloud.count, *array.shape[1:])
        group.create_dataset(name, shape, array.dtype, dcpl=creation, fill_time="never")
    metric = snapshot.cloud.metric
    group["points"].attrs.update(
        origin=metric.origin, unit=metric.unit, side=metric.side, period=metric.period
    )
    if snapshot.time is not None:
        group.attrs["time"] = snapshot.time
    for k, (name, field) in enumerate(zip(names, snapshot.fields, strict=True)):
        functionals = json.dumps([functional.terms for functional in field.functionals])
        attributes = {"name": name, "functionals": functionals, "neighbours": field.neighbours}
        group[f"fields/{k}"].attrs.update(attributes | asdict(field.kernel))


def _groups(solution: Solution) -> dict[str, Snapshot]:
    """Return everything that is stored as a snapshot is, by the path of its group."""
    groups = {f"snapshots/{k}": each for k, each in enumerate(solution.snapshots)}
    return groups | {
        f"comparisons/{k}": each.snapshot for k, each in enumerate(solution.comparisons)
    }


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
            for group, snapshot in _groups(solution).items():
                stream.check()
                _lay_out(file.create_group(group), snapshot, solution.model.unknowns)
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
        with h5py.File(scratch, "r+", **options) as file:
            for group, snapshot in _groups(solution).items():
                arrays = _arrays(snapshot)
                datasets = {name: file[f"{group}/{name}"] for name in arrays}
                first = snapshot.cloud.start
                with together(comm), explained("write", path, NO_SPACE):
                    if len(snapshot.cloud):
                        for name, array in arrays.items():
                            datasets[name][first : first + len(array)] = array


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


def _read_field(group: h5py.Group, rows: slice) -> Field:
    keys = group.attrs
    kernel = Kernel(
        keys["family"],
        tuple(keys["lengthscale"].tolist()),
        float(keys["nu"]),
        float(keys["amplitude"]),
        float(keys["nugget"]),
    )
    functionals = tuple(
        Functional(tuple((tuple(orders), coefficient) for orders, coefficient in terms))
        for terms in json.loads(keys["functionals"])
    )
    weights = group["weights"][rows] if "weights" in group else None
    samples = group["samples"][rows] if "samples" in group else None
    return Field(kernel, functionals, group["z"][rows], int(keys["neighbours"]), weights, samples)


@contextmanager
def _opened(comm: Comm, path: PathLike) -> Iterator[h5py.File]:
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
                yield file
        except KeyError as error:  # A part is missing, so it is reported as damaged.
            raise OSError from error


def read_snapshot(
    comm: Comm, path: PathLike, name: str, model: Model, last: Snapshot | None
) -> Snapshot:
    """Read this rank's share of the snapshot in the group of this ``name``. Collective.

    It shares the cloud of the ``last`` if their points are the same.
    """
    with _opened(comm, path) as file:
        group = file[name]
        rows = share(comm, len(group["points"]))
        keys = group["points"].attrs
        frame = (keys["origin"], keys["unit"], float(keys["side"]), keys["period"])
        metric = Metric(*frame, model.region.barrier, model.region.zones.of)
        zones = group["zones"][rows] if "zones" in group else None
        fields = [_read_field(group[f"fields/{k}"], rows) for k in range(len(group["fields"]))]
        coordinates = group["points"][rows]
        time = group.attrs.get("time")
        state = group["state"][rows] if "state" in group else None
    moved = anywhere(comm, last is None or not np.array_equal(last.cloud.coordinates, coordinates))
    cloud = Cloud(comm, metric, coordinates, zones=zones) if last is None or moved else last.cloud
    return Snapshot(cloud, fields, time, state)


def _attached(file: h5py.File, group: str) -> dict[str, Any]:
    """Return by name the arrays that ``_attach`` stored in a group."""
    return {dataset.attrs["name"]: dataset[()] for dataset in file.get(group, {}).values()}


def read(comm: Comm, path: PathLike) -> Solution:
    """Do as ``load`` does, but without the warning for a partial result. Collective."""
    with _opened(comm, path) as file:
        keys = json.loads(file["problem"][()])
        summary = json.loads(file["summary"][()])
        files = {name: content.tobytes() for name, content in _attached(file, "files").items()}
        keys["define"] |= _attached(file, "arrays")
        model = read_model(Problem(**keys), files, plain=file.attrs["format_version"] == 1)
        count = len(file["snapshots"])
        shares = [float(group.attrs["share"]) for group in file.get("comparisons", {}).values()]
    snapshots: list[Snapshot] = []
    for k in range(count):
        last = snapshots[-1] if snapshots else None
        snapshots.append(read_snapshot(comm, path, f"snapshots/{k}", model, last))
    comparisons = [
        Comparison(read_snapshot(comm, path, f"comparisons/{k}", model, None), share)
        for k, share in enumerate(shares)
    ]
    return Solution(comm, model, snapshots, summary, comparisons)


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
