"""The host's side of the sm90 epilogue: what it supports, its cost, and its kernel argument."""

import functools

import torch

from tileweld.kernels.common import tma
from tileweld.kernels.common.tiles import make_matrix, make_vector
from tileweld.kernels.common.tma import MMA_M
from tileweld.kernels.epilogue import Kind
from tileweld.kernels.epilogue.params import EpilogueParams, PartialSums, make_epilogue_params
from tileweld.kernels.gemm.problem import GemmProblem
from tileweld.sizes import get_alignment


def _can_store_by_tma(problem: GemmProblem) -> bool:
    outs = (segment.out for segment in problem.n_segments)
    return all(map(tma.can_store, (*outs, *problem.epilogue.get_tensors(Kind.OUTPUT_TILE).values())))


def get_store_vector_size(problem: GemmProblem) -> int:
    out = problem.out
    return 0 if _can_store_by_tma(problem) else get_alignment(out.shape[-1], *out.stride()[:-1], limit=4)


def get_subtile_n(problem: GemmProblem) -> int:
    return tma.get_swizzle_width(problem.out.itemsize)


def get_input_stages(problem: GemmProblem) -> int:
    return 2 if problem.epilogue.count_tensors(Kind.TILE) == 1 else 1


def estimate_epilogue_cost(problem: GemmProblem) -> float:
    """Return the epilogue's time relative to that of one TMA store per subtile."""
    epilogue = problem.epilogue
    cost = 1 + 0.99 * (epilogue.activation is not None) + 0.55 * epilogue.count_tensors(Kind.TILE, Kind.OUTPUT_TILE)
    return cost if _can_store_by_tma(problem) else 2 + cost


def make_sm90_epilogue_params(problem: GemmProblem, dtype: torch.dtype, partial_sums: PartialSums) -> EpilogueParams:
    """Return the parameters with the element types that epilogue.py describes."""
    epilogues = problem.segment_epilogues
    # If only some segments have a bias, the others get an empty vector, which loads as zeros.
    epilogue = max(epilogues, key=lambda epilogue: len(epilogue.tensors))
    row_vectors = tuple(
        tuple(make_vector(other.tensors.get(name, view[:0])) for other in epilogues)
        for name, view in epilogue.get_tensors(Kind.ROW_VECTOR).items()
    )
    make_descriptor = functools.partial(tma.make_descriptor, box_rows=MMA_M, box_cols=get_subtile_n(problem))
    make_output = make_descriptor if _can_store_by_tma(problem) else make_matrix
    return make_epilogue_params(epilogue, None, problem.out.shape, dtype, partial_sums)._replace(
        row_vectors=row_vectors,
        outs=tuple(make_output(segment.out) for segment in problem.n_segments),
        input_tiles=tuple(map(make_descriptor, epilogue.get_tensors(Kind.TILE).values())),
        output_tiles=tuple(map(make_output, epilogue.get_tensors(Kind.OUTPUT_TILE).values())),
    )


def supports_epilogue(problem: GemmProblem) -> bool:
    """Whether the tiles fit the buffers, which have one dtype for all outputs and one for all inputs."""
    out, inputs = problem.out, problem.epilogue.get_tensors(Kind.TILE).values()
    return (
        (not problem.extra_n_segments or _can_store_by_tma(problem))
        and all(view.dtype == out.dtype for view in problem.epilogue.get_tensors(Kind.OUTPUT_TILE).values())
        and all(tma.is_tma_compatible(view, ("row",)) and view.itemsize == out.itemsize for view in inputs)
        and len({view.dtype for view in inputs}) <= 1
    )
