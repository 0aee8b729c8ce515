"""Runs every operator on unaligned sizes, for compute-sanitizer. docs/numerics.md has the command."""

import os

import torch

from tests.cases import CASES
from tests.checks import evaluate, make_grad_outputs

COMMON_SIZES = [{"b": 3, "m": 67, "k": 131, "n": 33}, {"b": 1, "h": 1, "m": 1032, "k": 1027, "n": 1025}]
EXTRA_SIZES = {
    "softmax": [{"b": 1, "m": 8, "k": 50257}, {"b": 1, "m": 1, "k": 1_000_003}],
    "layer_norm": [{"b": 1, "m": 3, "k": 20011}],
    "layer_norm_linear": [{"b": 1, "m": 3, "k": 776, "n": 1001}, {"b": 1, "m": 30001, "k": 96, "n": 200}],
    "linear": [{"b": 1, "m": 16001, "k": 776, "n": 2200}],
    "mlp": [{"b": 1, "m": 30001, "k": k, "n": 424} for k in (104, 200, 776)],
    "gated_mlp": [{"b": 1, "m": m, "k": 776, "n": 1032} for m in (3, 2049)],
    "cross_entropy": [{"m": 9, "n": 50257}],
    "capped_cross_entropy": [{"b": 2, "m": 21, "n": 30011}],
    "chunked_cross_entropy": [{"b": 1, "m": 1031, "k": 136, "n": 20011}],
}

if __name__ == "__main__":
    os.environ["TILEWELD_AUTOTUNE"] = "off"
    for case in CASES:
        for sizes in COMMON_SIZES + EXTRA_SIZES.get(case.name, []):
            tensors = case.make_inputs(torch.bfloat16, **sizes)
            evaluate(case.function, tensors, make_grad_outputs(case.function, tensors))
        if case.name in ("matmul", "linears", "gated_mlp"):  # these have separate float32 GEMM kernels
            for m, n in ((2051, 1541), (21, 133)):
                tensors = case.make_inputs(torch.float32, b=1, m=m, k=1027, n=n)
                tensors[0][..., -1, -1] = torch.nan  # exercises the non-finite path of the last tiles
                evaluate(case.function, tensors, make_grad_outputs(case.function, tensors))
        print(case.name, flush=True)
