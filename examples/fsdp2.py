"""Trains a small patched Llama under FSDP2: torchrun --standalone --nproc-per-node 2 -m examples.fsdp2

Each process uses one GPU. Without GPUs, the processes run on the CPU with the gloo backend.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import tileweld as tw

VOCAB_SIZE = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("LOCAL_RANK is not set: run this example with torchrun")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)  # the same weights in every process
    sizes = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=2, use_cache=False, **sizes))
    report = tw.patch(model, keep_logits=False)
    # Shard whole layers: a submodule that is its own FSDP unit must be called, so it cannot be fused with others.
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    torch.manual_seed(1 + dist.get_rank())  # different data in every process
    if dist.get_rank() == 0:
        print(report)
    for step in range(options.steps):
        input_ids = ((torch.randint(VOCAB_SIZE, (4, 1)) + torch.arange(options.length)) % VOCAB_SIZE).to(device)
        loss = model(input_ids=input_ids, labels=input_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
