"""Tiny models of every family. They share one width, so that they share compiled kernels."""

import functools

import torch
from torch import nn

from tests.cases import DEVICE

WIDTH, INTERMEDIATE_SIZE, NUM_HEADS, VOCAB_SIZE, BATCH, LENGTH = 64, 128, 2, 101, 2, 16

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_attention_heads": NUM_HEADS,
    "num_hidden_layers": 1,
}
_TEXT = _SIZES | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": WIDTH // NUM_HEADS}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SOFTCAPPED_DECODER = _DECODER | {"sliding_window": 4, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}


def build_transformers_model(architecture, settings, **overrides):
    import transformers

    model_type = getattr(transformers, architecture)
    return model_type(model_type.config_class(**settings | overrides))


def _build_timm_model(architecture, settings, **overrides):
    import timm.models

    return getattr(timm.models, architecture)(num_classes=8, **settings | overrides)


def _build_encoder_layer(**overrides):
    return nn.TransformerEncoderLayer(
        WIDTH, NUM_HEADS, INTERMEDIATE_SIZE, **{"dropout": 0.0, "batch_first": True} | overrides
    )


def _build_sequential():
    return nn.Sequential(
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, INTERMEDIATE_SIZE),
        nn.GELU(),
        nn.Linear(INTERMEDIATE_SIZE, WIDTH),
        nn.Tanh(),
    )


_GPT2 = {name: size for name, size in _TEXT.items() if name != "intermediate_size"} | {"n_inner": INTERMEDIATE_SIZE}
_DISTILBERT = {
    "dim": WIDTH,
    "hidden_dim": INTERMEDIATE_SIZE,
    "n_heads": NUM_HEADS,
    "n_layers": 1,
    "vocab_size": VOCAB_SIZE,
}
_TRANSFORMERS = {
    "gpt2": ("GPT2LMHeadModel", _GPT2 | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "bert": ("BertForMaskedLM", _TEXT | _NO_DROPOUT),
    "roberta": ("RobertaForMaskedLM", _TEXT | _NO_DROPOUT),
    "distilbert": ("DistilBertForMaskedLM", _DISTILBERT | {"dropout": 0.0, "attention_dropout": 0.0}),
    "vit": ("ViTForImageClassification", _SIZES | _NO_DROPOUT | {"image_size": 16, "patch_size": 4}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma": ("GemmaForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _SOFTCAPPED_DECODER | {"attn_implementation": "eager"}),
    "gemma3": ("Gemma3ForCausalLM", _SOFTCAPPED_DECODER),
}
_TIMM_SIZES = {"img_size": 16, "embed_dim": WIDTH, "mlp_ratio": INTERMEDIATE_SIZE / WIDTH, "drop_path_rate": 0.0}
_TIMM = {
    "timm_vit": ("VisionTransformer", _TIMM_SIZES | {"patch_size": 4, "depth": 1, "num_heads": NUM_HEADS}),
    "swin": (
        "SwinTransformer",
        _TIMM_SIZES | {"patch_size": 2, "depths": (2,), "num_heads": (NUM_HEADS,), "window_size": 4},
    ),
    "convnext": ("ConvNeXt", {"depths": (1, 1, 0, 0), "dims": (WIDTH,) * 4, "patch_size": 1, "ls_init_value": 0.5}),
}
FAMILIES = {
    **{name: functools.partial(build_transformers_model, *spec) for name, spec in _TRANSFORMERS.items()},
    **{name: functools.partial(_build_timm_model, *spec) for name, spec in _TIMM.items()},
    "encoder_layer": _build_encoder_layer,
    "sequential": _build_sequential,
}


def build_model(family, dtype=torch.float32, device=DEVICE, **overrides):
    """Build a seeded model. Biases and norm weights are perturbed, because zeros and ones would hide errors."""
    torch.manual_seed(0)
    model = FAMILIES[family](**overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "position_bias" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            elif parameter.ndim == 2:
                parameter.normal_(std=0.1)
    return model.to(device, dtype)


def make_inputs(family, dtype=torch.float32, device=DEVICE, seed=1):
    """Return the keyword arguments for one step. Text inputs have padding and labels."""
    generator = torch.Generator().manual_seed(seed)
    if family in ("encoder_layer", "sequential"):
        tokens = torch.randn(BATCH, LENGTH, WIDTH, generator=generator).to(device, dtype)
        return {"src" if family == "encoder_layer" else "input": tokens}
    if family in ("vit", *_TIMM):
        images = torch.randn(BATCH, 3, 16, 16, generator=generator).to(device, dtype)
        return {"pixel_values" if family == "vit" else "x": images}
    ids = torch.randint(2, VOCAB_SIZE, (BATCH, LENGTH), generator=generator).to(device)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
