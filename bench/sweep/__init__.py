"""The random-shape benchmark, of every operator on untuned shapes: `python -m bench.sweep`."""
