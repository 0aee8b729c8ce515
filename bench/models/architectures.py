"""Randomly initialized models with published shapes and no dropout. Nothing is downloaded."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Module


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: str  # "decoder" or "encoder" from transformers, or "vision" from timm
    model_type: str
    layer_class_name: str  # the repeated module, which the per-layer baseline compiles
    config: dict[str, Any]
    shallow_config: dict[str, Any]  # overrides that keep every kind of layer, with far less activation memory

    def build_model(self, device: str, dtype: torch.dtype, shallow: bool = False) -> Module:
        config = self.config | self.shallow_config if shallow else self.config
        with torch.device(device):
            if self.kind == "vision":
                import timm

                return timm.create_model(self.model_type, **config).to(dtype, memory_format=torch.channels_last)
            from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

            auto_class = AutoModelForCausalLM if self.kind == "decoder" else AutoModel
            model = auto_class.from_config(AutoConfig.for_model(self.model_type, **config), dtype=dtype)
        model.loss_type = "ForCausalLM"  # GPT-2 otherwise logs that it assumes so, which breaks torch.compile's graph
        return model


def add_lora(model: Module, float32_adapters: bool) -> Module:
    """Add rank-16 adapters to every projection. `lora_A` and `lora_B` are random, so both have nonzero gradients.

    `float32_adapters=True` is PEFT's default; otherwise the adapters have the model's dtype.
    """
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    with torch.device(next(model.parameters()).device):
        return peft.get_peft_model(model, config, autocast_adapter_dtype=float32_adapters)


_TWO_LAYERS = {"num_hidden_layers": 2}
_LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_LLAMA_8B = _LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "tie_word_embeddings": False,
}
_QWEN3 = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_GEMMA3 = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}

GPT2 = Architecture(
    "GPT-2", "decoder", "gpt2", "GPT2Block", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, {"n_layer": 2}
)
LLAMA = Architecture("Llama-1B", "decoder", "llama", "LlamaDecoderLayer", _LLAMA_1B, _TWO_LAYERS)
LLAMA_8B = replace(LLAMA, name="Llama-8B (8 layers)", config=_LLAMA_8B)
LLAMA_8B_FULL = replace(LLAMA, name="Llama-8B", config=_LLAMA_8B | {"num_hidden_layers": 32})
QWEN3 = Architecture("Qwen3-0.6B", "decoder", "qwen3", "Qwen3DecoderLayer", _QWEN3, _TWO_LAYERS)
# Every sixth layer has full attention.
GEMMA3 = Architecture("Gemma 3 1B", "decoder", "gemma3_text", "Gemma3DecoderLayer", _GEMMA3, {"num_hidden_layers": 6})
BERT = Architecture("BERT-base", "encoder", "bert", "BertLayer", {}, _TWO_LAYERS)
VIT = Architecture("ViT-B/16", "vision", "vit_base_patch16_224", "Block", {}, {"depth": 2})
SWIN = Architecture(
    "Swin-T",
    "vision",
    "swin_tiny_patch4_window7_224",
    "SwinTransformerBlock",
    {"drop_path_rate": 0.0},
    {"depths": (1,) * 4},
)
# With the default layer scale of 1e-6, an incorrect block would pass the correctness check.
CONVNEXT = Architecture(
    "ConvNeXt-T", "vision", "convnext_tiny", "ConvNeXtBlock", {"ls_init_value": 0.1}, {"depths": (1,) * 4}
)
