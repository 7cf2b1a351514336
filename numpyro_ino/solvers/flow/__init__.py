"""Gradient flow, in the eigenvectors of the neural tangent kernel."""
