"""Every entry of the built-in table is the key of a task, and names one of that task's candidates.

A renamed task, field or configuration would otherwise be a silent cache miss.
"""

import dataclasses
import typing

import pytest
import torch

from tileweld.autotune import cache, search
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels import fused_mlp, norm, pointwise, rope, softmax
from tileweld.kernels.cross_entropy import CrossEntropyTask
from tileweld.kernels.epilogue import Epilogue, EpilogueOp, ops
from tileweld.kernels.fused_mlp import back_to_back
from tileweld.kernels.gemm import GemmTask, Operand
from tileweld.planning.layouts import allocate_temporary
from tileweld.sizes import round_up

pytestmark = pytest.mark.cpu

_H100 = ARCHITECTURES["sm_90"]
_SEGMENT_SIZE = 64
_NORM_SHAPES = {"norm.weight": "k", "norm.bias": "k", "norm.mean": "m", "norm.rstd": "m"}
_MLP_SHAPES = _NORM_SHAPES | {
    **dict.fromkeys(("input", "residual_grad", "input_grad", "normalized"), "mk"),
    **dict.fromkeys(("weight1", "weight_up"), "kh"),
    **dict.fromkeys(("preactivation", "up_out", "preactivation_grad", "hidden"), "mh"),
    **dict.fromkeys(("norm_weight_grad", "norm_bias_grad"), "k"),
    **{"bias1": "h", "weight2": "hn", "bias2": "n"},
}
_EPILOGUE_OPS = {op.stored_name: op for op in vars(ops).values() if isinstance(op, EpilogueOp)}
_EPILOGUE_SHAPES = {"epilogue.bias": "n", "epilogue.column_sums": "n", "epilogue.scale": "1"}
_GEMM_SHAPES = _NORM_SHAPES | {
    **_EPILOGUE_SHAPES,
    **{"a": "bmk", "b": "bkn", "b_up": "kn", "a_row_sums": "m"},
    **{"extra_n_segments.b": "ks", "extra_n_segments.bias": "s", "extra_n_segments.out": "ms"},
    **{"extra_k_segments.a": "ms", "extra_k_segments.b": "sn"},
}
_LOSS_SHAPES = {"target": "bm1", "grad_losses": "bm1", "losses": "m", "grad_scale": "1"}
_LOSS_SHAPES |= dict.fromkeys(("denominator_terms", "statistics", "saved_statistics"), "m2")
# Task class: (a letter per bucket, the default shape of a tensor field, the shapes of other fields)
_TASKS = {
    GemmTask: ("bmkn", "bmn", _GEMM_SHAPES),
    pointwise.PointwiseTask: ("bmn", "bmn", _EPILOGUE_SHAPES),
    norm.NormForwardTask: ("mk", "mk", _NORM_SHAPES),
    norm.NormBackwardTask: ("mk", "mk", _NORM_SHAPES | {"grad_weight": "k", "grad_bias": "k"}),
    **dict.fromkeys((fused_mlp.FusedMlpForward, back_to_back.BackToBackForward), ("mkhn", "mn", _MLP_SHAPES)),
    **dict.fromkeys((fused_mlp.FusedMlpBackward, back_to_back.BackToBackBackward), ("mkhn", "mn", _MLP_SHAPES)),
    softmax.SoftmaxTask: ("bmn", "bmn", {}),
    CrossEntropyTask: ("bmn", "bmn", _LOSS_SHAPES),
    rope.RopeTask: ("mhd", "1hmd", {"cos": "1md", "sin": "1md", "k": "12md", "k_out": "12md"}),
}


def build_view(shape, description, is_sector_misaligned):
    dtype_name, layout = description.split(":")
    dtype = getattr(torch, dtype_name)
    if layout == "strided":
        return allocate_temporary((*shape, 2), dtype)[..., 0]
    if "column" in layout:
        transposed = (*shape[:-2], shape[-1], shape[-2])
        return build_view(transposed, description.replace("column", "row"), is_sector_misaligned).mT
    pitch = round_up(shape[-1], 16) + (1 if "unaligned" in layout else 8 * is_sector_misaligned)
    return allocate_temporary((*shape[:-1], pitch), dtype)[..., : shape[-1]]


def build_field(annotation, path, values):
    """Return the value of the field at `path`, from the flattened `values` of a key."""
    if path in values or not any(name.startswith(f"{path}.") for name in values):
        return values.get(path, False if annotation is bool else () if typing.get_origin(annotation) is tuple else None)
    if annotation is Epilogue:
        fields = {name.partition(".")[2]: value for name, value in values.items() if name.startswith(f"{path}.")}
        return Epilogue(_EPILOGUE_OPS[fields.pop("op")], fields.pop("activation", None), **fields)
    field_type = (typing.get_args(annotation) or [annotation])[0]
    if typing.get_origin(annotation) is tuple:
        indices = sorted({name.split(".")[1] for name in values if name.startswith(f"{path}.")})
        return tuple(build_field(field_type, f"{path}.{index}", values) for index in indices)
    hints = typing.get_type_hints(field_type)
    return field_type(**{name: build_field(hints[name], f"{path}.{name}", values) for name in field_type._fields})


def build_task(task_class, key):
    letters, default_shape, shapes = _TASKS[task_class]
    _, buckets, *words = key.split()
    sizes = dict(zip(letters, map(int, buckets.split("x")), strict=False)) | {"1": 1, "2": 2, "s": _SEGMENT_SIZE}
    sizes.setdefault("n", sizes.get("h"))
    for letter, segments in (("n", "extra_n_segments"), ("k", "extra_k_segments")):
        if count := sum(word.startswith(segments) and ".b=" in word for word in words):
            sizes[letter] -= count * _SEGMENT_SIZE
    if task_class is rope.RopeTask:
        sizes["h"], sizes["d"] = sizes["h"] - 2, 2 * sizes["d"]
    if "has_unaligned_rows" in words:
        sizes["n"] -= 7
    values = {}
    for path, _, text in (word.partition("=") for word in words):
        if ":" in text:
            field_letters = shapes.get(".".join(part for part in path.split(".") if not part.isdigit()), default_shape)
            shape = [sizes[letter] for letter in field_letters if letter != "b" or sizes["b"] > 1]
            shape = [2, *shape] if path == "input" and "reduces_splits" in words else shape
            values[path] = build_view(shape, text, f"{path}-sector-misaligned" in words)
            if task_class is GemmTask and path.rpartition(".")[2] in ("a", "b", "b_up"):
                values[path] = Operand(values[path], values[path].dtype)
        else:
            values[path] = text or True
    if "residual_grad" in values and "weight2" in values:  # the residual's gradient is the output's
        values["residual_grad"] = values["grad_output"]
    fields = dataclasses.fields(task_class)
    return task_class(**{field.name: build_field(field.type, field.name, values) for field in fields})


def list_keys(task_class):
    return [key for _, key in cache.load_builtin_tables() if key.split()[0] == task_class.stored_name]


def test_every_entry_names_a_task_class():
    assert sum(len(list_keys(task_class)) for task_class in _TASKS) == len(cache.load_builtin_tables()) > 500


@pytest.mark.parametrize("task_class", _TASKS, ids=lambda task_class: task_class.stored_name)
def test_every_entry_resolves_to_a_candidate(task_class):
    device = dataclasses.replace(_H100, name="NVIDIA H100 80GB HBM3")
    for key in list_keys(task_class):
        task = build_task(task_class, key)
        assert task.get_tuning_key() == key
        assert search.lookup_table_config(task, device) is not None, key
