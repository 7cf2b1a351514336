"""The torus behind a grid, and the Fourier transforms on both."""
