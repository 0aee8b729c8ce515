"""Selects each task's configuration from the cache, the built-in tables, timing or the cost model."""
