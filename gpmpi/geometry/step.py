"""STEP files, which Gmsh turns into a mesh of second order. Not collective.

It runs as a process of its own, since its CAD kernel prints, keeps global state and may crash.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from gpmpi.errors import InputError

_ELEMENTS_A_TURN = 24  # Their parabolas are then right to 1e-5 of the radius.
_LONGEST = 600  # Seconds.
_LONGEST_CAUSE = 200  # Characters.
_SOURCE = "shape.step"
_TARGET = "shape.msh"


def _write_mesh() -> None:
    """Mesh the file in the working folder, with a group for each face and each solid."""
    import gmsh

    gmsh.initialize(readConfigFiles=False)
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setString("Geometry.OCCTargetUnit", "M")
    gmsh.model.occ.importShapes(_SOURCE)
    if len(gmsh.model.occ.getEntities(3)) > 1:
        gmsh.model.occ.removeAllDuplicates()  # So that solids which touch share their faces.
    gmsh.model.occ.synchronize()
    if not gmsh.model.getEntities(3):
        sys.exit("it holds no solid")
    for dimension, kind in ((2, "face"), (3, "solid")):
        for number, (_, tag) in enumerate(gmsh.model.getEntities(dimension), 1):
            gmsh.model.addPhysicalGroup(dimension, [tag], name=f"{kind}_{number}")
    gmsh.option.setNumber("Mesh.MeshSizeFromCurvature", _ELEMENTS_A_TURN)
    gmsh.option.setNumber("Mesh.MeshSizeExtendFromBoundary", 0)
    gmsh.option.setNumber("Mesh.MeshSizeFromPoints", 0)
    gmsh.option.setNumber("Mesh.ElementOrder", 2)
    gmsh.option.setNumber("Mesh.Binary", 1)
    gmsh.option.setNumber("Mesh.MshFileVersion", 4.1)  # Its default changes with its releases.
    gmsh.model.mesh.generate(3)
    gmsh.write(_TARGET)


def meshed(name: str, content: bytes) -> bytes:
    """Return an MSH file, in metres, for the STEP file ``name``, or raise InputError."""
    if find_spec("gmsh") is None:
        raise InputError(
            f"Reading {name} needs Gmsh's Python package. Install it with `pip install gmsh`, "
            "or give the shape as an .msh or .stl file."
        )
    with TemporaryDirectory() as folder:
        Path(folder, _SOURCE).write_bytes(content)
        command = [sys.executable, "-m", __name__]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_LONGEST)
        except subprocess.TimeoutExpired:
            cause = f"it took over {_LONGEST} s"
        else:
            if done.returncode == 0:
                return Path(folder, _TARGET).read_bytes()
            lines = done.stderr.decode(errors="replace").splitlines() or ["it crashed"]
            cause = lines[-1].replace(_SOURCE, name)[:_LONGEST_CAUSE]
    raise InputError(
        f"Gmsh cannot make a shape of {name} ({cause}). Check that it is whole and holds solids, "
        "or give the shape as an .msh or .stl file."
    )


if __name__ == "__main__":
    _write_mesh()
