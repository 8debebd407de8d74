"""Gauss-Newton on the collocation equations, from coarse point sets to fine."""
