"""The cases of `python -m bench.models` and their performance targets."""

from dataclasses import replace
from typing import Any

from bench.models.architectures import BERT, CONVNEXT, GEMMA3, GPT2, LLAMA, LLAMA_8B, LLAMA_8B_FULL, QWEN3, SWIN, VIT
from bench.models.workload import COMPILED, CUDA_GRAPH, FIRST_STEP, GENERATE, INFERENCE, TRAINING, ModelWorkload
from bench.targets import PER_LAYER, REPEATED


def get_all_workloads() -> list[ModelWorkload]:
    with_liger = ("compile", PER_LAYER, "eager", "Liger")
    gpt2 = ModelWorkload(GPT2, TRAINING, 16, 1024, {"best": 1.5, "MiB": 5200}, 18, keep_logits=False)
    llama = ModelWorkload(
        LLAMA, TRAINING, 4, 2048, {"best": 1.2, "memory of Liger": 1}, 26, with_liger, keep_logits=False
    )
    # With adapters or dynamic shapes, the whole model takes minutes to compile.
    llama_per_layer = replace(llama, baselines=(PER_LAYER, "eager", "Liger"))
    lora = replace(llama_per_layer, lora=True, targets={"Liger": 1, "memory of Liger": 1}, eager_peak_gib=28)
    vit = ModelWorkload(VIT, TRAINING, 128, 224, {"best": 1.25}, 9)
    bert = ModelWorkload(BERT, INFERENCE, 1, 128, {"eager": 2}, 1)
    eager_only: Any = {"targets": {"eager": 1}, "baselines": ("eager",)}
    changing: Any = {"min_length": 257, "length": 512, "targets": {"best": 3, REPEATED: 1 / 1.15}}
    changing_llama = replace(llama_per_layer, eager_peak_gib=9, **changing)
    changing_bert = replace(bert, batch_size=16, baselines=(PER_LAYER, "eager"), **changing)
    without_cudnn: Any = {"cudnn_baselines": False, "targets": {"best": 1}}
    generate = ModelWorkload(LLAMA, GENERATE, 1, 64, {"compile": 2.2}, 2, ("compile", "eager"))
    headline = [
        gpt2,
        llama,
        replace(llama, architecture=LLAMA_8B, targets={"best": 1}, eager_peak_gib=28),
        replace(changing_llama, **without_cudnn),
        lora,
        replace(lora, float32_adapters=True, eager_peak_gib=35),
        vit,
        ModelWorkload(SWIN, TRAINING, 128, 224, {"eager": 1.25}, 9),
        ModelWorkload(CONVNEXT, TRAINING, 128, 224, {"eager": 1.25}, 8),
        bert,
        ModelWorkload(BERT, INFERENCE, 64, 512, {"eager": 1.3}, 2),
        replace(generate, architecture=GPT2, targets={"compile": 2}),
        replace(generate, baselines=("compile", "eager", "Liger")),
    ]
    variants = [
        replace(gpt2, keep_logits=True, **eager_only),
        replace(llama, keep_logits=True, **eager_only),
        replace(gpt2, autocast=True, eager_peak_gib=21, **eager_only),
        replace(vit, autocast=True, eager_peak_gib=11, **eager_only),
        changing_llama,
        changing_bert,
        replace(changing_bert, **without_cudnn),
        replace(generate, batch_size=32),
        replace(generate, top_p=0.9),
        replace(generate, batch_size=32, top_p=0.9),
        replace(generate, architecture=LLAMA_8B_FULL, targets={"peak bandwidth": 0.85}),
        replace(generate, architecture=QWEN3, targets={"compile": 2}),
        replace(generate, architecture=GEMMA3, targets={"compile": 2}),
        replace(gpt2, variant=COMPILED, targets={"best": 1}),
        replace(bert, variant=CUDA_GRAPH, targets={"eager": 1, "best": 1}),
        replace(gpt2, variant=FIRST_STEP, targets={"best": 1}, baselines=("compile", PER_LAYER)),
    ]
    return [*headline, *(replace(workload, headline=False) for workload in variants)]
