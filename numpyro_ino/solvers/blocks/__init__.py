"""What the exact solvers share: a basis in which the covariance falls into independent blocks."""
