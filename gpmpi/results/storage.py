"""Results in HDF5, written in parallel and read on any number of ranks. docs/results.md gives the format."""

import json
import os
import secrets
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
from gpmpi.arrays import Floats
from gpmpi.errors import InputError, explained
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, anywhere, share, together
from gpmpi.parallel.launch import world
from gpmpi.results.solution import Snapshot, Solution
from gpmpi.spatial.cloud import Cloud, Metric

FORMAT_VERSION = 1
_LIBRARIES = ("numpy", "scipy", "numba", "sympy", "mpi4py", "petsc4py", "h5py")

type PathLike = str | os.PathLike[str]


def _is_result(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path, "r", locking=False) as file:
        return bool(file.attrs.get("format") == "gpmpi")


def _scratch_name(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")


def check_target(comm: Comm, path: PathLike) -> None:
    """Refuse a path that cannot be written, or that holds something other than a result. Collective."""
    with together(comm), explained("write", path, "Choose another path for the result."):
        if comm.size > 1 and not h5py.get_config().mpi:
            raise InputError("This h5py was built without MPI, so it cannot write in parallel. Install one with it.")
        target = Path(path).resolve()
        if comm.rank == 0:
            if target.exists() and not (target.is_file() and (target.stat().st_size == 0 or _is_result(target))):
                raise InputError(f"{path} exists and is not a gpmpi result, so it is kept. Choose another path.")
            (probe := _scratch_name(target)).touch()
            probe.unlink()


@contextmanager
def _replacing(comm: Comm, path: PathLike) -> Iterator[Path]:
    """Yield a scratch file that takes the place of ``path``, whole, if the block succeeds."""
    target = Path(path).resolve()
    scratch = comm.bcast(_scratch_name(target))
    try:
        yield scratch
        with together(comm), explained("write", path, "Free some space, or choose another path."):
            if comm.rank == 0:
                with scratch.open("rb") as stream:
                    os.fsync(stream.fileno())
                scratch.replace(target)
    finally:
        if comm.rank == 0:
            scratch.unlink(missing_ok=True)


def _arrays(snapshot: Snapshot) -> dict[str, Floats]:
    """Return the arrays with a row for each point, by their paths in a snapshot's group."""
    arrays = {"points": snapshot.cloud.coordinates} | ({} if snapshot.state is None else {"state": snapshot.state})
    for k, field in enumerate(snapshot.fields):
        own = {"z": field.values, "weights": field.weights, "samples": field.samples}
        arrays |= {f"fields/{k}/{name}": array for name, array in own.items() if array is not None}
    return arrays


def _lay_out(group: h5py.Group, snapshot: Snapshot, names: list[str]) -> None:
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    for name, array in _arrays(snapshot).items():
        group.create_dataset(name, (snapshot.cloud.count, *array.shape[1:]), "f8", dcpl=creation, fill_time="never")
    metric = snapshot.cloud.metric
    group["points"].attrs.update(origin=metric.origin, unit=metric.unit, side=metric.side, period=metric.period)
    if snapshot.time is not None:
        group.attrs["time"] = snapshot.time
    for k, (name, field) in enumerate(zip(names, snapshot.fields, strict=True)):
        functionals = json.dumps([functional.terms for functional in field.functionals])
        attributes = {"name": name, "functionals": functionals, "neighbours": field.neighbours}
        group[f"fields/{k}"].attrs.update(attributes | asdict(field.kernel))


def _texts(solution: Solution) -> dict[str, Any]:
    versions = {"gpmpi": __version__, "mpi": MPI.get_vendor(), **{name: version(name) for name in _LIBRARIES}}
    return {"problem": solution.problem.as_keys("json"), "summary": solution.summary, "versions": versions}


def save(solution: Solution, path: PathLike) -> None:
    """Write the solution. An earlier result at ``path`` stays until the new one is whole. Collective."""
    comm, remedy = solution.comm, "Free some space, or choose another path."
    check_target(comm, path)
    with _replacing(comm, path) as scratch:
        # One rank lays the file out and reserves its space, so that little can fail in the parallel part.
        with together(comm), explained("write", path, remedy):
            if comm.rank == 0:
                with h5py.File(scratch, "w", locking=False) as file:
                    file.attrs.update(format="gpmpi", format_version=FORMAT_VERSION)
                    for name, value in _texts(solution).items():
                        file[name] = np.bytes_(json.dumps(value))
                    for k, (name, content) in enumerate(solution.model.files.contents.items()):
                        file.create_dataset(f"files/{k}", data=np.frombuffer(content, np.uint8)).attrs["name"] = name
                    for k, snapshot in enumerate(solution.snapshots):
                        _lay_out(file.create_group(f"snapshots/{k}"), snapshot, solution.model.unknowns)
                if hasattr(os, "posix_fallocate"):
                    with scratch.open("r+b") as stream:
                        os.posix_fallocate(stream.fileno(), 0, scratch.stat().st_size)
        options = {"driver": "mpio", "comm": comm} if comm.size > 1 else {"locking": False}
        with h5py.File(scratch, "r+", **options) as file:
            for k, snapshot in enumerate(solution.snapshots):
                datasets = [(file[f"snapshots/{k}/{name}"], array) for name, array in _arrays(snapshot).items()]
                with together(comm), explained("write", path, remedy):
                    for dataset, array in datasets if len(snapshot.cloud) else []:
                        dataset[snapshot.cloud.start : snapshot.cloud.start + len(array)] = array


def _read_field(group: h5py.Group, rows: slice) -> Field:
    keys = group.attrs
    lengthscale = tuple(keys["lengthscale"].tolist())
    kernel = Kernel(keys["family"], lengthscale, float(keys["nu"]), float(keys["amplitude"]), float(keys["nugget"]))
    functionals = tuple(
        Functional(tuple((tuple(orders), c) for orders, c in terms)) for terms in json.loads(keys["functionals"])
    )
    weights, samples = (group[name][rows] if name in group else None for name in ("weights", "samples"))
    return Field(kernel, functionals, group["z"][rows], int(keys["neighbours"]), weights, samples)


@contextmanager
def _opened(comm: Comm, path: PathLike) -> Iterator[h5py.File]:
    with together(comm), explained("read", path, "Check the path, or run the problem again."):
        Path(path).open("rb").close()
        if not _is_result(Path(path)):
            raise InputError(f"{path} is not a gpmpi result. Give the .h5 file that gpmpi run wrote.")
        with h5py.File(path, "r", locking=False) as file:
            if (found := file.attrs["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} has format {found}, and this gpmpi reads up to {FORMAT_VERSION}. Upgrade it.")
            try:
                yield file
            except KeyError as error:
                raise OSError from error


def _read_snapshot(comm: Comm, path: PathLike, number: int, model: Model, last: Snapshot | None) -> Snapshot:
    with _opened(comm, path) as file:
        group = file[f"snapshots/{number}"]
        rows, keys = share(comm, len(group["points"])), group["points"].attrs
        metric = Metric(keys["origin"], keys["unit"], float(keys["side"]), keys["period"], model.region.barrier)
        fields = [_read_field(group[f"fields/{k}"], rows) for k in range(len(group["fields"]))]
        coordinates, time = group["points"][rows], group.attrs.get("time")
        state = group["state"][rows] if "state" in group else None
    same = not anywhere(comm, last is None or not np.array_equal(last.cloud.coordinates, coordinates))
    return Snapshot(last.cloud if last and same else Cloud(comm, metric, coordinates), fields, time, state)


def load(path: PathLike, comm: Comm | None = None) -> Solution:
    """Read a result, giving each rank of ``comm`` (by default the world) its share. Collective."""
    comm = world(comm)
    with _opened(comm, path) as file:
        keys, summary = (json.loads(file[name][()]) for name in ("problem", "summary"))
        files = {each.attrs["name"]: each[()].tobytes() for each in file.get("files", {}).values()}
        model, count = Model(Problem(**keys), files), len(file["snapshots"])
    snapshots: list[Snapshot] = []
    for k in range(count):
        snapshots.append(_read_snapshot(comm, path, k, model, snapshots[-1] if k else None))
    return Solution(comm, model, snapshots, summary)
