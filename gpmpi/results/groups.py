"""Snapshots as groups of an HDF5 file. Nothing here communicates.

Small snapshots on the same points share those, and are laid out by copying, since an attribute
costs far more than their values do.
"""

import json
from dataclasses import asdict, replace
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5s

from gpmpi.arrays import Floats, Indices
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field
from gpmpi.parallel.collective import Comm, share
from gpmpi.results.snapshot import Snapshot

_MOST_COPIED = 20_000  # Points. A copy writes the values once more.
_OF_THE_CLOUD = ("points", "zones")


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


def _is_like(snapshot: Snapshot, last: Snapshot | None) -> bool:
    """Tell whether two snapshots differ only in their times and values."""
    if last is None or last.cloud is not snapshot.cloud or snapshot.cloud.count > _MOST_COPIED:
        return False
    forms = [
        [(field.kernel, field.functionals, field.neighbours) for field in each.fields]
        for each in (snapshot, last)
    ]
    is_plain = snapshot.state is None and last.state is None and snapshot.time is not None
    return is_plain and snapshot.fields[0].samples is None and forms[0] == forms[1]


def lay_out(parent: h5py.Group, snapshots: list[Snapshot], names: list[str]) -> None:
    """Give each snapshot a numbered group, with space for its values."""
    last = like = None
    for number, snapshot in enumerate(snapshots):
        group = parent.create_group(str(number))
        if like is not None and _is_like(snapshot, last):
            h5py.h5o.copy(like.id, b"fields", group.id, b"fields")
            for name in _OF_THE_CLOUD[: 1 + (snapshot.cloud.zones is not None)]:
                group.id.links.create_hard(name.encode(), like.id, name.encode())
            group.attrs["time"] = snapshot.time
        else:
            _lay_out(group, snapshot, names)
            like = group
        last = snapshot


def fill(parent: h5py.Group, snapshots: list[Snapshot]) -> None:
    """Write this rank's rows into the groups that ``lay_out`` made."""
    for number, (snapshot, last) in enumerate(zip(snapshots, [None, *snapshots], strict=False)):
        shared = _OF_THE_CLOUD if _is_like(snapshot, last) else ()
        for name, array in _arrays(snapshot).items():
            if name not in shared and array.size:
                dataset = h5d.open(parent.id, f"{number}/{name}".encode())
                rows = dataset.get_space()
                rows.select_hyperslab((snapshot.cloud.start, *[0] * (array.ndim - 1)), array.shape)
                dataset.write(h5s.create_simple(array.shape), rows, np.ascontiguousarray(array))


class Places(NamedTuple):
    """This rank's ``coordinates`` and ``zones``, and the ``frame`` of their metric."""

    coordinates: Floats
    zones: Indices | None
    frame: tuple[Floats, Floats, float, Floats]


class Content(NamedTuple):
    """A snapshot, but for the cloud, which only all ranks together can make."""

    places: Places
    fields: list[Field]
    time: float | None
    state: Floats | None


def _values(group: h5py.Group, name: str, rows: slice, mapped: np.memmap | None) -> Floats:
    """Return these rows of a dataset, as a view of the ``mapped`` file if there is one."""
    dataset = h5d.open(group.id, name.encode())
    offset = None if mapped is None else dataset.get_offset()
    if mapped is None or offset is None:
        return h5py.Dataset(dataset, readonly=True)[rows]
    return np.ndarray(dataset.shape, dataset.dtype, mapped, offset)[rows]


def _read_field(group: h5py.Group, rows: slice, mapped: np.memmap | None) -> Field:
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
    values = _values(group, "z", rows, mapped)
    return Field(kernel, functionals, values, int(keys["neighbours"]), weights, samples)


def _content(group: h5py.Group, rows: slice, mapped: np.memmap | None) -> Content:
    keys = group["points"].attrs
    frame = (keys["origin"], keys["unit"], float(keys["side"]), keys["period"])
    zones = group["zones"][rows] if "zones" in group else None
    fields = [_read_field(group[f"fields/{k}"], rows, mapped) for k in range(len(group["fields"]))]
    state = group["state"][rows] if "state" in group else None
    places = Places(group["points"][rows], zones, frame)
    return Content(places, fields, group.attrs.get("time"), state)


def contents(comm: Comm, parent: h5py.Group | None, mapped: np.memmap | None) -> list[Content]:
    """Return this rank's share of each numbered group. The last is never ``mapped``."""
    found: list[Content] = []
    points = None
    rows = slice(0)
    count = 0 if parent is None else len(parent)
    for number in range(count):
        assert parent is not None
        group = parent[str(number)]
        view = mapped if number < count - 1 else None
        own = h5d.open(group.id, b"points")
        if own == points:
            fields = [
                replace(field, values=_values(group, f"fields/{k}/z", rows, view))
                for k, field in enumerate(found[-1].fields)
            ]
            found.append(found[-1]._replace(fields=fields, time=group.attrs["time"]))
        else:
            points = own
            rows = share(comm, own.shape[0])
            found.append(_content(group, rows, view))
    return found
