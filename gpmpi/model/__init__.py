"""A problem as understood: its equations in SymPy, their functionals, its data and its priors."""
