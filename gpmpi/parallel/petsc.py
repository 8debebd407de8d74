"""PETSc, started as gpmpi needs it. Importing this starts MPI too."""

import re

from gpmpi.parallel.launch import start_petsc

PETSc = start_petsc()

_ALLOCATION_FAILED = 55  # PETSC_ERR_MEM
# While solving, PETSc passes this on only as text.
_MUMPS_ALLOCATION_FAILED = re.compile(r"INFOG\(1\)=-13\b")


def is_out_of_memory(error: Exception) -> bool:
    """Say whether this is PETSc's report that an allocation failed."""
    if not isinstance(error, PETSc.Error):
        return False
    return error.ierr == _ALLOCATION_FAILED or bool(_MUMPS_ALLOCATION_FAILED.search(str(error)))
