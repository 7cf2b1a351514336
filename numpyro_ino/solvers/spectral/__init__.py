"""The exact solver for stationary covariances, and its parts."""
