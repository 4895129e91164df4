"""Dimensions, scalar expressions, primitives, graphs, kernel stages and their NumPy meaning."""
