"""Benchmarks of whole models, patched and unpatched: `python -m bench.models`."""
