"""The back end for a CPU: SciPy's LAPACK, called in place from compiled programs."""
