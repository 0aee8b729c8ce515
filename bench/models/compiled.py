"""The torch.compile configurations that need more than `torch.compile(model)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def compile_layers(model: Module, layer_class_name: str, **compile_options: Any) -> None:
    """Layers of equal shape share one graph, and transformers can omit the attention mask outside of tracing."""
    layers = [module for module in model.modules() if type(module).__name__ == layer_class_name]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no submodule of class {layer_class_name!r}")
    for layer in layers:
        layer.compile(**compile_options)


def compile_head_with_loss(decoder: Any, **compile_options: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function from tokens and labels to the loss, in which the head and the loss are one graph."""

    @torch.compile(**compile_options)
    def compute_head_loss(hidden_states: Tensor, labels: Tensor) -> Tensor:
        return decoder.loss_function(decoder.lm_head(hidden_states), labels, decoder.config.vocab_size)

    def compute_loss(tokens: Tensor, labels: Tensor) -> Tensor:
        return compute_head_loss(decoder.base_model(input_ids=tokens, use_cache=False).last_hidden_state, labels)

    return compute_loss


def make_static_cache_generate(model: Any, max_cache_length: int) -> Callable[..., Any]:
    """Return `model.generate` with one static cache, with which transformers compiles decoding into a CUDA graph.

    `cache_implementation="static"` allocates a cache per call, and each new address records the graph again.
    """
    from transformers import CompileConfig, StaticCache

    cache, compile_config = StaticCache(model.config, max_cache_length), CompileConfig(dynamic=False)

    def generate(tokens: Tensor, **options: Any) -> Any:
        cache.reset()
        # Later versions of transformers prefer `cache=`, which 5.17 lacks.
        return model.generate(tokens, past_key_values=cache, compile_config=compile_config, **options)

    return generate
