"""Runs a custom Triton kernel with Tileweld's autotuner and launcher. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl

import tileweld as tw


@tw.tuned(
    space={"BLOCK": [256, 1024, 4096], "num_warps": [2, 4, 8]},
    grid=lambda arguments: triton.cdiv(arguments["size"], arguments["BLOCK"]),
    writes=["y"],
    sizes=["size"],
)
@triton.jit
def add_scaled(x: "tl.tensor", y: "tl.tensor", scale: "float", size: "int", BLOCK: tl.constexpr) -> None:
    """Compute `y += scale * x`. One program reads `BLOCK` elements of `x` and `y`, and writes those of `y`."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    tl.store(y + offsets, tl.load(y + offsets, mask) + scale * tl.load(x + offsets, mask), mask)


if __name__ == "__main__":
    x, y = torch.ones(2, 10_000, device="cuda" if torch.cuda.is_available() else "cpu")
    print(tw.explain(add_scaled, x, y, 2.0, len(x)))
    print(y[:3])
