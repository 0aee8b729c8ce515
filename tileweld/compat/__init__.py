"""Private PyTorch and Triton APIs, and the differences between their versions."""
