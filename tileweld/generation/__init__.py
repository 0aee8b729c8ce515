"""The decode loop of a patched model's `generate`. It raises NotImplementedError for whatever it cannot do exactly."""
