"""The exact solver for separable covariances, and its parts."""
