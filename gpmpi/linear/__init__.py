"""Sparse least squares with PETSc: direct solvers, and multigrid on the max-min hierarchy."""
