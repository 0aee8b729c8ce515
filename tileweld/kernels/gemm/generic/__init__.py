"""The GEMM kernel for every GPU and the interpreter: pointer loads, any strides."""
