"""A distributed patched model matches the original model in one process."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tileweld as tw
from tests.patching.compare import assert_close, run_step
from tests.patching.models import DEVICE, build_model, make_inputs
from tileweld.dispatch.records import KernelCall, record_calls

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
_FULLY_FUSED_OPERATORS = {"linears", "rope", "gated_mlp", "linear_cross_entropy"}


def _apply_ddp(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def _apply_fsdp_per_layer(model, mesh):
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


def _apply_fsdp_per_submodule(model, mesh):
    layer = model.model.layers[0]
    for unit in (layer.input_layernorm, layer.self_attn.o_proj, layer.mlp, [model.model.norm, model.lm_head]):
        fully_shard(unit, mesh=mesh)
    return _apply_fsdp_per_layer(model, mesh)


def _apply_tensor_parallel(model, mesh):
    column_parallel_names = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
    plan = {name: ColwiseParallel() for name in column_parallel_names}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    parallelize_module(model.model.layers[0], mesh, plan)
    return model


# The operators that must still run kernels under each strategy.
_EXPECTED_OPERATORS = {
    _apply_ddp: _FULLY_FUSED_OPERATORS,
    _apply_fsdp_per_layer: _FULLY_FUSED_OPERATORS,
    _apply_fsdp_per_submodule: {"linears", "rope", "gated_mlp", "cross_entropy"},
    _apply_tensor_parallel: {"norm", "rope", "gated_activation", "linear_cross_entropy"},
}


def _compute_gradients(model, wrapped, arguments):
    """Return the unsharded gradients by name, and the names of the operators that ran kernels."""
    model.zero_grad()
    with record_calls() as events:
        wrapped(**arguments).loss.backward()
    gradients = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    full_gradients = {
        name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in gradients.items()
    }
    return full_gradients, {event.name for event in events if isinstance(event, KernelCall)}


def _check_strategy(distribute, mesh, patch_first):
    rank, world_size = mesh.get_rank(), mesh.size()
    model, original = (build_model("llama", DTYPE, num_key_value_heads=world_size) for _ in range(2))
    arguments, token_count = make_inputs("llama"), 100
    expected = run_step(original, arguments | {"num_items_in_batch": token_count})
    expected = {name: value for name, value in expected.items() if name.endswith(".grad")}
    if distribute is not _apply_tensor_parallel:  # data parallelism splits the batch and averages gradients
        arguments = {name: value.chunk(world_size)[rank] for name, value in arguments.items()}
        token_count /= world_size
    arguments["num_items_in_batch"] = token_count

    if patch_first:
        tw.patch(model, keep_logits=False)
    wrapped = distribute(model, mesh)
    if not patch_first:
        tw.patch(wrapped, keep_logits=False)
    gradients, operators = _compute_gradients(model, wrapped, arguments)
    assert_close(gradients, expected, DTYPE)
    assert _EXPECTED_OPERATORS[distribute] <= operators, distribute

    tw.unpatch(wrapped)
    gradients, operators = _compute_gradients(model, wrapped, arguments)
    assert_close(gradients, expected, DTYPE)
    assert not operators


def _check_all_strategies(rank, world_size, store_directory):
    torch.set_num_threads(1)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store_directory}/store", rank=rank, world_size=world_size)
    try:
        mesh = init_device_mesh(DEVICE, (world_size,))
        for distribute in _EXPECTED_OPERATORS:
            for patch_first in (True, False):
                _check_strategy(distribute, mesh, patch_first)
    finally:
        dist.destroy_process_group()


def _run_worker(*arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _check_all_strategies(*arguments)
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the process


@pytest.mark.cpu
def test_distributed_gradients_match_with_two_gloo_processes(tmp_path):
    # The fork server imports PyTorch and transformers once for both processes.
    torch.multiprocessing.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])
    torch.multiprocessing.start_processes(_run_worker, (2, tmp_path), nprocs=2, start_method="forkserver")


@pytest.mark.gpu
def test_distributed_gradients_match_with_one_nccl_process(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    _check_all_strategies(0, 1, tmp_path)
