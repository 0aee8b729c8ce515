"""Fingerprints of the library code that the rules implement.

A code name identifies the source, in whichever class it appears: RoBERTa's layer is "BertLayer". To support a new
version or family, review how its source differs, and add the fingerprint that the report prints.
"""

from tileweld.compat.modules import CONVOLUTION_METHOD, FEED_FORWARD_METHOD, SELF_ATTENTION_METHOD

_FINGERPRINTS: dict[str, tuple[str, ...]] = {
    # transformers 5.17 to 5.27
    "Conv1D": ("38cd135446",),
    "GELUActivation": ("23042bec08",),
    "NewGELUActivation": ("909e55ea62",),
    "FastGELUActivation": ("11edc2cb5b",),
    "QuickGELUActivation": ("ea32b89238",),
    "SiLUActivation": ("b79da22cff",),
    "ReLUSquaredActivation": ("168e375c62",),
    "GPT2Attention": ("3768e8b7e7", "ece99407af"),
    "GPT2MLP": ("cad8ea9edc",),
    "GPT2Block": ("c06e0e5b4a",),
    "GPT2LMHeadModel": ("cbc9c6477f", "9d1491f0d4"),
    "BertSelfAttention": ("2cbac3e44e", "0619f01377"),
    "BertAttention": ("4a7499ebf0",),
    "BertIntermediate": ("7eaf0c4dd2",),
    "BertOutput": ("52daf57e7a",),
    "BertLayer": ("bef79192f8",),
    "DistilBertSelfAttention": ("831f513c5b",),
    "DistilBertFFN": ("81bfd700b5",),
    "DistilBertBlock": ("0a15c83358",),
    "ViTAttention": ("fd5bf7b22a",),
    "ViTMLP": ("c645f0f8b2",),
    "ViTLayer": ("b9d3bd8b37",),
    "ForCausalLMLoss": ("3c368a9ac6",),
    "LlamaRMSNorm": ("ef03e8f93e",),
    "LlamaMLP": ("83c5d39bd4",),
    "LlamaAttention": ("065b9d0d4d", "d73712642f"),
    "LlamaDecoderLayer": ("29548c409f",),
    "LlamaForCausalLM": ("a9950f004b", "821d0f2f10"),
    "apply_rotary_pos_emb": ("2ef228cb8c",),
    "MistralAttention": ("cf5cb572fb", "7508176ef4"),
    "Qwen2Attention": ("fa46c635f1", "246ebc3bbc"),
    "Qwen3Attention": ("e031bbb671", "e188c0bd67"),
    "GemmaRMSNorm": ("7bff5c7eab",),
    "Gemma2Attention": ("9ad5266899", "4df9d098b0"),
    "Gemma2DecoderLayer": ("d917895cf4",),
    "Gemma2ForCausalLM": ("11cfd0e8f0", "59e182402e"),
    "Gemma3Attention": ("4f4de23fe6", "7a3952c943"),
    # timm 1.0.29 to 1.1.0
    "timm.LayerNorm": ("5259be29cf",),
    "timm.LayerNorm2d": ("001385b36d",),
    "timm.Mlp": ("f4aa81d7be",),
    "timm.Attention": ("51fd184890",),
    "timm.LayerScale": ("7c77d7e8d5",),
    "timm.DropPath": ("7d4131bacb",),
    "timm.GELU": ("d6151fe82c",),
    "timm.GELUTanh": ("3bf53f2978",),
    "timm.Block": ("7420afca15",),
    "timm.WindowAttention": ("50ae1b3a90",),
    "timm.SwinTransformerBlock": ("c7c6ae8113",),
    "timm.ConvNeXtBlock": ("646595b178",),
    # peft 0.18 to 0.22
    "peft.LoraLinear": ("b75a84d8cd",),
}
CODE_NAME_BY_FINGERPRINT: dict[str | None, str] = {
    fingerprint: name for name, versions in _FINGERPRINTS.items() for fingerprint in versions
}

# Methods and functions that the code calls and that its rule also replaces. They are part of its fingerprint.
INLINED_CALLEES: dict[str | None, tuple[str, ...]] = {
    "BertLayer": ("feed_forward_chunk",),
    "DistilBertFFN": ("ff_chunk",),
    "GemmaRMSNorm": ("_norm",),
    "apply_rotary_pos_emb": ("rotate_half",),
    "ForCausalLMLoss": ("fixed_cross_entropy",),
    "timm.WindowAttention": ("_get_rel_pos_bias",),
    "timm.SwinTransformerBlock": ("_attn",),
    "nn.TransformerEncoderLayer": (SELF_ATTENTION_METHOD, FEED_FORWARD_METHOD),
    "nn.Conv2d": (CONVOLUTION_METHOD,),
}
