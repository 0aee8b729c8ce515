"""Layer shapes: those of real model families, and random ones."""

import math
import random
from typing import NamedTuple


class LayerShape(NamedTuple):
    width: int
    hidden_width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_classes: int
    length: int


MODEL_SHAPES = {
    # Language
    "GPT-2": LayerShape(768, 3072, 12, 12, 64, 50257, 1024),
    "GPT-2 XL": LayerShape(1600, 6400, 25, 25, 64, 50257, 1024),
    "SmolLM-135M": LayerShape(576, 1536, 9, 3, 64, 49152, 2048),
    "Llama-3-8B": LayerShape(4096, 14336, 32, 8, 128, 128256, 4096),
    "Qwen2.5-0.5B": LayerShape(896, 4864, 14, 2, 64, 151936, 2048),
    "Qwen2.5-7B": LayerShape(3584, 18944, 28, 4, 128, 152064, 4096),
    "Gemma-2-2B": LayerShape(2304, 9216, 8, 4, 256, 256000, 2048),
    "Phi-3-mini": LayerShape(3072, 8192, 32, 32, 96, 32064, 4096),
    "MiniLM": LayerShape(384, 1536, 12, 12, 32, 30522, 256),
    # Vision
    "ViT-L/16": LayerShape(1024, 4096, 16, 16, 64, 21843, 197),
    "ViT-H/14": LayerShape(1280, 5120, 16, 16, 80, 1000, 257),
    "SigLIP-400M": LayerShape(1152, 4304, 16, 16, 72, 32000, 729),
    "Swin-T, first stage": LayerShape(96, 384, 3, 3, 32, 1000, 49),
    "Swin-L, first stage": LayerShape(192, 768, 6, 6, 32, 21841, 144),
    # Speech
    "Whisper tiny": LayerShape(384, 1536, 6, 6, 64, 51865, 1500),
    "Whisper large-v3": LayerShape(1280, 5120, 20, 20, 64, 51866, 1500),
    "wav2vec 2.0": LayerShape(768, 3072, 12, 12, 64, 32, 499),
    # Protein
    "ESM-2 35M": LayerShape(480, 1920, 20, 20, 24, 33, 1024),
    "ESM-2 3B": LayerShape(2560, 10240, 40, 40, 64, 33, 1024),
    "AlphaFold 2, pairs": LayerShape(128, 512, 4, 4, 32, 64, 384),
}
_MODEL_SHAPE_PROBABILITY, _ALIGNED_PROBABILITY = 0.65, 0.7


def sample_log_uniform(rng: random.Random, minimum: int, maximum: int) -> int:
    return int(math.exp(rng.uniform(math.log(minimum), math.log(maximum + 1))))


def sample_shape(rng: random.Random) -> LayerShape:
    if rng.random() < _MODEL_SHAPE_PROBABILITY:
        return rng.choice(list(MODEL_SHAPES.values()))

    def sample_size(minimum: int, maximum: int) -> int:
        size = sample_log_uniform(rng, minimum, maximum)
        return size - size % 8 if rng.random() < _ALIGNED_PROBABILITY else size

    width, num_kv_heads, head_dim = sample_size(32, 8192), sample_log_uniform(rng, 1, 12), 8 * rng.randint(2, 24)
    num_heads = num_kv_heads * rng.choice((1, 2, 4, 7))
    return LayerShape(
        width,
        sample_size(width, 4 * width),
        num_heads,
        num_kv_heads,
        head_dim,
        sample_size(16, 200_000),
        sample_size(16, 4096),
    )
