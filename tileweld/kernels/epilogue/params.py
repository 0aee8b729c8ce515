"""An epilogue as a kernel argument, with its bound tensors grouped by kind.

The layout avoids two bugs of Triton 3.6. It cannot take the length of a tuple that contains None at any depth, so
unbound arguments are left out. It loses the constants of an inner tuple if the outer one also has fields that are not
tuples and does not end with a constant, so every field of `EpilogueParams` is a tuple.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tileweld.kernels.common.activations import Activation, get_activation
from tileweld.kernels.common.reductions import allocate_partial_sums
from tileweld.kernels.common.tiles import Matrix, make_matrix, make_vector
from tileweld.kernels.epilogue.arguments import INPUT_KINDS, OUTPUT_KINDS, Epilogue, Kind
from tileweld.planning.arguments import ConstexprInt, DynamicInt
from tileweld.planning.plan import Plan

type PartialSums = tuple[tuple[Any, ...], tuple[Any, ...]]  # a Matrix for each row sum, and for each column sum


class OpConstants(NamedTuple):
    """How to call an op's function, and which of its results to keep."""

    # For each input, its index among the loaded values, or -1 if it is unbound. The values are in the order of
    # INPUT_KINDS, followed by the second accumulator.
    input_indices: tuple[int, ...]
    # For each bound output, its index among the results.
    output_tile_indices: tuple[int, ...]
    row_sum_indices: tuple[int, ...]
    column_sum_indices: tuple[int, ...]
    activation: Activation
    function: Any


class OutputBounds(NamedTuple):
    m: int
    n: int


class EpilogueParams(NamedTuple):
    """The comments give the element types for kernels that use pointers. The sm90 GEMM replaces some."""

    scalars: tuple[Any, ...]  # pointer
    row_vectors: tuple[Any, ...]  # Vector
    column_vectors: tuple[Any, ...]  # Matrix with one column
    outs: tuple[Any, ...]  # Matrix: the main output, if it is stored
    input_tiles: tuple[Any, ...]  # Matrix
    output_tiles: tuple[Any, ...]  # Matrix
    row_sums: tuple[Any, ...]  # Matrix with a row of partial sums for each tile along n
    column_sums: tuple[Any, ...]  # Matrix with a row of partial sums for each tile along m
    bounds: OutputBounds | tuple[()]  # empty unless the sums need a bounds mask
    op: OpConstants


@contextmanager
def allocate_epilogue_sums(plan: Plan, epilogue: Epilogue, m_tiles: int, n_tiles: int) -> Iterator[PartialSums]:
    """Yield the partial sums of a kernel that has `m_tiles` by `n_tiles` tiles. On exit, plan their reduction."""
    row_sums = [view.view(-1) for view in epilogue.get_tensors(Kind.ROW_SUM).values()]
    column_sums = list(epilogue.get_tensors(Kind.COLUMN_SUM).values())
    with (
        allocate_partial_sums(plan, n_tiles, row_sums) as row_partials,
        allocate_partial_sums(plan, m_tiles, column_sums) as column_partials,
    ):
        yield tuple(row_partials), tuple(column_partials)


def make_epilogue_params(
    epilogue: Epilogue, out: Matrix | None, shape: Sequence[int], dtype: torch.dtype, partial_sums: PartialSums
) -> EpilogueParams:
    """Describe `epilogue` for an output of `shape`. The activation has the accuracy of `dtype`."""
    row_sums, column_sums = partial_sums
    needs_mask = row_sums or (column_sums and not epilogue.op.preserves_zeros)
    return EpilogueParams(
        scalars=tuple(epilogue.get_tensors(Kind.SCALAR).values()),
        row_vectors=tuple(map(make_vector, epilogue.get_tensors(Kind.ROW_VECTOR).values())),
        column_vectors=tuple(
            make_matrix(view[..., None]) for view in epilogue.get_tensors(Kind.COLUMN_VECTOR).values()
        ),
        outs=() if out is None else (out,),
        input_tiles=tuple(map(make_matrix, epilogue.get_tensors(Kind.TILE).values())),
        output_tiles=tuple(map(make_matrix, epilogue.get_tensors(Kind.OUTPUT_TILE).values())),
        row_sums=row_sums,
        column_sums=column_sums,
        bounds=OutputBounds(*map(DynamicInt, shape[-2:])) if needs_mask else (),
        op=_make_op_constants(epilogue, dtype),
    )


def _make_op_constants(epilogue: Epilogue, dtype: torch.dtype) -> OpConstants:
    op = epilogue.op
    loaded = [*(name for kind in INPUT_KINDS for name in epilogue.get_tensors(kind)), epilogue.accumulator_name]
    results = ["out", *op.get_names(*OUTPUT_KINDS)]
    inputs = (loaded.index(name) if name in loaded else -1 for name in op.get_names(*INPUT_KINDS))
    output_tiles, row_sums, column_sums = (
        tuple(ConstexprInt(results.index(name)) for name in epilogue.get_tensors(kind)) for kind in OUTPUT_KINDS
    )
    activation = get_activation(epilogue.activation, dtype)
    return OpConstants(tuple(map(ConstexprInt, inputs)), output_tiles, row_sums, column_sums, activation, op.function)
