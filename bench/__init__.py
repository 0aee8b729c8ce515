"""Benchmarks of Tileweld against baselines on a GPU: `python -m bench`. See docs/benchmarks.md."""
