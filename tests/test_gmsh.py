"""Meshes that Gmsh wrote; data/gmsh/make.py says what each holds."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, poisson
from mpi4py import MPI

import gpmpi
from gpmpi.geometry.meshes import read_gmsh
from gpmpi.solver.discretise import prepare

MESHES = ROOT / "tests" / "data" / "gmsh"
# These fill [0, 2] x [0, 1] (x [0, 1]). The end x = 0 is reversed in its group, and "ends" holds
# both ends again.
BLOCKS = [
    *sorted(MESHES.glob("plate-*")),
    *sorted(MESHES.glob("bar-*")),
    *sorted(MESHES.glob("skin?-4*")),
]
ACROSS = {"left": "u = 0", "right side": "u = 1", "default": "dn(u) = 0"}


def read(name):
    return read_gmsh(name, (MESHES / name).read_bytes())


def sizes(grouped):
    """Return the length or area of each group on the boundary."""
    body = grouped.shape.body
    return {
        name: body.sizes[np.isin(body.labels, parts)].sum()
        for name, parts in grouped.groups.items()
        if parts
    }


def laplace(name, boundary, points=300, **domain):
    return poisson(
        "lap(u) = 0", domain={"file": MESHES / name} | domain, boundary=boundary, points=points
    )


@pytest.mark.parametrize("path", BLOCKS, ids=lambda path: path.stem)
def test_every_group_keeps_its_elements(path):
    grouped = read(path.name)
    body = grouped.shape.body
    sides = {2: 4, 3: 8}[body.vertices.shape[1]]
    assert sizes(grouped) == pytest.approx(
        {"left": 1, "right side": 1, "ends": 2, "surface": sides}
    )
    assert body.normals[np.isin(body.labels, grouped.groups["left"]), 0] == pytest.approx(-1)
    assert grouped.shape.flaw is None


@pytest.mark.parametrize(
    "name", ["rod-4b.msh", "plate-all-4.msh", "outline-2.msh", "bar-ghosts-4.msh"]
)
def test_conditions_hold_on_reversed_and_doubly_grouped_ends(comm, name):
    solution = gpmpi.solve(laplace(name, ACROSS), comm)
    point = [0.5, 0.3, 0.6][: solution.model.dimension]
    assert solution.evaluate([point], "u") == pytest.approx(0.25, abs=1e-4)


def test_the_second_group_of_an_entity_takes_a_condition():
    boundary = {"ends": "u = 1 + x", "default": "dn(u) = 0"}
    assert gpmpi.solve(laplace("plate-4.msh", boundary)).evaluate([0.5, 0.3], "u") == pytest.approx(
        1.5, abs=1e-4
    )


def test_overlapping_groups_must_agree():
    prepare(
        MPI.COMM_SELF,
        laplace("plate-4.msh", {"left": "u = 0", "ends": "u = 0", "default": "dn(u) = 0"}),
    )
    with pytest.raises(gpmpi.InputError, match="more than one physical group, 'left' and 'ends'"):
        prepare(
            MPI.COMM_SELF,
            laplace("plate-4.msh", {"left": "u = 0", "ends": "u = 1", "default": "dn(u) = 0"}),
        )


def test_groups_without_a_name_or_with_an_accent():
    outer = 12 * 2 * np.sin(np.pi / 12)  # The perimeter of 12 equal chords of the unit circle.
    half_bore = 4 * np.sin(np.pi / 8)
    assert sizes(read("ring-4.msh")) == pytest.approx(
        {"group_7": outer, "bore": half_bore, "böre": half_bore}
    )


def test_cells_may_meet_in_one_node():
    grouped = read("pinched-2.msh")
    assert sizes(grouped) == pytest.approx({"surface": 8})
    assert grouped.shape.flaw is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("emptied-2.msh", "save it in format 4.1"),
        ("ends-4.msh", "Physical Surface"),
        ("skin2-2.msh", "Physical Surface"),
        ("split-2_1.msh", "only one partition"),
        ("split-4_1.msh", "only one partition"),
        *((path.name, "without sharing their nodes") for path in sorted(MESHES.glob("unjoined-*"))),
    ],
)
def test_meshes_that_would_mislead_are_refused(name, message):
    boundary = {"default": "u = 0"} | ({"left": "u = 1"} if name.startswith("emptied") else {})
    with pytest.raises(gpmpi.InputError, match=message):
        prepare(MPI.COMM_SELF, laplace(name, boundary))


@pytest.mark.parametrize("name", ["interface", "body"])
def test_a_group_inside_takes_no_condition(name):
    with pytest.raises(gpmpi.InputError, match="no elements on the boundary"):
        prepare(MPI.COMM_SELF, laplace("plate-4.msh", ACROSS | {name: "u = 2"}))


@pytest.mark.parametrize("name", ["plate-2.msh", "plate-2b.msh", "plate-4.msh", "plate-4b.msh"])
def test_a_file_that_is_cut_short_is_refused(name):
    content = (MESHES / name).read_bytes()
    for end in range(0, len(content) - len(b"$EndElements\n"), 97):
        for damaged in (content[:end], content[:end] + b"\n$EndElements\n"):
            with pytest.raises(gpmpi.InputError, match="cannot be read as a Gmsh mesh"):
                read_gmsh(name, damaged)


def test_a_script_is_not_run(tmp_path):
    (tmp_path / "a.msh").write_text(f'Printf("ran") > "{tmp_path / "ran"}";\n')
    with pytest.raises(gpmpi.InputError, match="cannot be read as a Gmsh mesh"):
        gpmpi.solve(poisson(domain={"file": tmp_path / "a.msh"}))
    assert not (tmp_path / "ran").exists()


def test_a_stored_result_opens_whatever_its_groups_were_called():
    """Version 0.1 solved this on plate-4.msh, and knew the reversed end as group_-1."""
    stored = gpmpi.load(ROOT / "tests" / "data" / "format-1-mesh.h5")
    assert stored.evaluate([0.5, 0.3], "u") == pytest.approx(0.25, abs=1e-4)


A_CUBE = """
import sys, gmsh
gmsh.initialize()
gmsh.model.occ.addBox(0, 0, 0, 1, 1, 1)
inner = gmsh.model.occ.addPoint(0.5, 0.5, 0.5)
gmsh.model.occ.synchronize()
gmsh.model.mesh.embed(0, [inner], 3, 1)
gmsh.model.addPhysicalGroup(2, [1, 2], name="ends")
gmsh.model.addPhysicalGroup(3, [1], name="body")
gmsh.model.mesh.generate(3)
gmsh.model.mesh.partition(2)
gmsh.option.setNumber("Mesh.Binary", int(sys.argv[1]))
gmsh.write("default.msh")
"""


@pytest.mark.parametrize("binary", "01")
def test_what_the_installed_gmsh_writes_by_default_is_read(tmp_path, binary):
    subprocess.run([sys.executable, "-c", A_CUBE, binary], cwd=tmp_path, check=True)
    grouped = read_gmsh("default.msh", (tmp_path / "default.msh").read_bytes())
    assert sizes(grouped)["ends"] == pytest.approx(2)
