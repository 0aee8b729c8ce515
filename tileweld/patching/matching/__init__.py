"""Identifies the library code that a module runs."""
