"""Compiles, loads and launches the kernels of a plan."""
