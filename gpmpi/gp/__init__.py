"""Gaussian processes: kernels, local conditioning, the sparse factor and prediction."""
