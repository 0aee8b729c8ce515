"""The persistent, warp-specialized GEMM kernel for Hopper, in Gluon."""
