"""The approximate solver for local kernels, and its parts."""
