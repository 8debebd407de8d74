"""Choosing kernels by Empirical Bayes or Kernel Flow, for equations and for scattered data."""
