"""The solver that learns the covariance between output points from the outputs."""
