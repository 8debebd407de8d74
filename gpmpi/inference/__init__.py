"""Inverse problems and error bars, by the Laplace approximation about the Gauss-Newton solution."""
