"""Meshes, point clouds and graphs: their cells, their Laplacian, and interpolation on them."""
