"""Many runs, or one run in windows, as a Dask graph.

MPI stays out of the workers: each task starts a job.
"""
