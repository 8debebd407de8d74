"""PETSc, started as gpmpi needs it. Importing this starts MPI too."""

import re
from importlib import import_module
from typing import Any

import petsc4py

# PETSc would answer SIGTERM, SIGPIPE and their like with a crash report, in place of the program's own handlers.
petsc4py.init(["gpmpi", "-no_signal_handler"])
PETSc: Any = import_module("petsc4py.PETSc")

_ALLOCATION_FAILED = 55  # PETSC_ERR_MEM
_MUMPS_ALLOCATION_FAILED = re.compile(
    r"INFOG\(1\)=-13\b"
)  # While solving, PETSc passes this on only as text.


def is_out_of_memory(error: Exception) -> bool:
    """Say whether this is PETSc's report that an allocation failed."""
    if not isinstance(error, PETSc.Error):
        return False
    return error.ierr == _ALLOCATION_FAILED or bool(_MUMPS_ALLOCATION_FAILED.search(str(error)))
