"""The spectral solver for equivariant kernels."""
