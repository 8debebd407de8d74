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
  - scipy >=1.15
  - sympy >=1.13
  - pandas >=2.2
  - pydantic >=2.7
  - shapely >=2.1
  - meshio >=5.3
  - trimesh >=4
  - charset-normalizer
  - matplotlib-base >=3.8
  - distributed >=2025.1
  - dask-jobqueue >=0.9
  - cryptography
  - psutil
  - threadpoolctl
  # Building, testing and benchmarks
  - pip
  - setuptools >=77
  - pytest
  - pytest-mpi
  - pytest-xdist
  - hypothesis
  - bokeh >=3.1
  - ruff
  - mypy
  # From PyPI
  - pip:
      - manifold3d>=3.5
      - gmsh>=4.13
