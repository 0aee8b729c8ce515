"""Device functions that load, apply and store an epilogue's arguments by kind, through pointers.

`tile_coords` is (batch_coords, rows, cols). Sequences of values are lists, so that the interpreter can concatenate them
with comprehensions.
"""

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.epilogue.params import EpilogueParams, OpConstants, OutputBounds


@triton.jit
def load_scalars(epilogue: "EpilogueParams") -> "list":
    return [tl.load(pointer).to(tl.float32) for pointer in epilogue.scalars]


@triton.jit
def load_row_invariants(epilogue: "EpilogueParams", cols: "tl.tensor") -> "list":
    """Load the scalars and row vectors. Kernels do so before their main loop, which hides the latency."""
    return load_scalars(epilogue) + [tiles.load_vector(vector, cols)[None, :] for vector in epilogue.row_vectors]


@triton.jit
def load_column_vector(vector: "Matrix", batch_coords: "tuple", rows: "tl.tensor") -> "tl.tensor":
    addresses = vector.pointer + tiles.get_row_offsets(vector, batch_coords, rows)
    return tl.load(addresses, rows[:, None] < vector.rows, 0.0).to(tl.float32)


@triton.jit
def apply_op(acc: "tl.tensor", inputs: "list", op: "OpConstants") -> "tuple":
    """Return the results of the op's function. `inputs` is in the order that `op.input_indices` describes."""
    return op.function(acc, *[None if index < 0 else inputs[index] for index in op.input_indices], op.activation)


@triton.jit
def _zero_out_of_bounds(
    tile: "tl.tensor", bounds: "OutputBounds | tuple[()]", rows: "tl.tensor", cols: "tl.tensor"
) -> "tl.tensor":
    if len(bounds) > 0:
        tile = tl.where((rows[:, None] < bounds.m) & (cols[None, :] < bounds.n), tile, 0.0)
    return tile


@triton.jit
def store_row_sums(results: "tuple", epilogue: "EpilogueParams", tile_coords: "tuple", n_tile: "tl.tensor") -> None:
    """Store the tile's row sums in row `n_tile` of their partial sums."""
    for index in tl.static_range(len(epilogue.row_sums)):
        _store_row_sum(
            epilogue.row_sums[index], results[epilogue.op.row_sum_indices[index]], epilogue.bounds, tile_coords, n_tile
        )


@triton.jit
def _store_row_sum(
    partials: "Matrix", tile: "tl.tensor", bounds: "OutputBounds", tile_coords: "tuple", n_tile: "tl.tensor"
) -> None:
    batch_coords, rows, cols = tile_coords
    batch_index, _ = batch_coords
    sums = tl.sum(_zero_out_of_bounds(tile, bounds, rows, cols), 1).to(partials.pointer.dtype.element_ty)
    flat_rows = batch_index * bounds.m + rows
    tl.store(partials.pointer + (n_tile * partials.row_stride + flat_rows * partials.col_stride), sums, rows < bounds.m)


@triton.jit
def get_column_summands(results: "tuple", epilogue: "EpilogueParams", rows: "tl.tensor", cols: "tl.tensor") -> "list":
    """Return the tile to reduce for each column sum. A kernel may add several before `store_column_sums`."""
    return [
        _zero_out_of_bounds(results[index], epilogue.bounds, rows, cols) for index in epilogue.op.column_sum_indices
    ]


@triton.jit
def add_summands(left: "list", right: "list") -> "list":
    sums = []
    for index in tl.static_range(len(left)):
        sums += [left[index] + right[index]]
    return sums


@triton.jit
def store_column_sums(summands: "list", epilogue: "EpilogueParams", m_tile: "tl.tensor", cols: "tl.tensor") -> None:
    """Store the column sums of `summands` in row `m_tile` of their partial sums."""
    for index in tl.static_range(len(epilogue.column_sums)):
        tiles.store_column_sums(epilogue.column_sums[index], m_tile, cols, summands[index])


@triton.jit
def run_epilogue(
    acc: "tl.tensor",
    second_acc: "tl.tensor | None",
    row_invariants: "list",
    epilogue: "EpilogueParams",
    tile_coords: "tuple",
    n_tile: "tl.tensor",
) -> "list":
    """Load the remaining inputs, apply the op, and store all outputs but the column sums. Return their summands."""
    batch_coords, rows, cols = tile_coords
    inputs = row_invariants + [load_column_vector(vector, batch_coords, rows) for vector in epilogue.column_vectors]
    inputs += [tiles.load(matrix, batch_coords, rows, cols) for matrix in epilogue.input_tiles]
    if second_acc is not None:
        inputs += [second_acc]
    results = apply_op(acc, inputs, epilogue.op)
    if len(epilogue.outs) > 0:
        tiles.store(epilogue.outs[0], batch_coords, rows, cols, results[0])
    for index in tl.static_range(len(epilogue.output_tiles)):
        tile = results[epilogue.op.output_tile_indices[index]]
        tiles.store(epilogue.output_tiles[index], batch_coords, rows, cols, tile)
    store_row_sums(results, epilogue, tile_coords, n_tile)
    return get_column_summands(results, epilogue, rows, cols)
