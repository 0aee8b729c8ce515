"""Reports the kernels that a call launched, and their share of the hardware's peak throughput."""
