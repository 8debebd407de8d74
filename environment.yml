channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.12,<3.13
  - mpich
  - mpi4py >=4
  - petsc >=3.25 real_*
  - petsc4py >=3.25
  - h5py >=3.11 mpi_mpich_*
  - numba >=0.68,<0.70
  - numpy >=2
  - scipy >=1.13
  - sympy >=1.13
  - pandas >=2.2
  - pydantic >=2.7
  - shapely >=2
  - meshio >=5.3
  - trimesh >=4
  - matplotlib-base >=3.8
  - psutil
  - threadpoolctl
  # Building, testing and benchmarks
  - pip
  - setuptools >=77
  - pytest
  - pytest-mpi
  - hypothesis
  - ruff
  - mypy
