"""The private parts of transformers that Tileweld uses. Importing this module does not import transformers."""

import copy
import inspect
from typing import Any

from torch.nn import Module

# `generate` looks these up on the model's class. Its public `custom_generate` gets neither streamer nor tokenizer.
SAMPLE_METHOD = "_sample"
OTHER_SEARCH_METHODS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}
# What the decode loop replaces. It calls `_prefill`.
REPLACED_METHODS = (
    SAMPLE_METHOD,
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)


def uses_attention_interface(model_class: type) -> bool:
    """Return whether `model_class` has the standard loop, and declares that it calls any registered attention."""
    loop_name = getattr(getattr(model_class, SAMPLE_METHOD, None), "__qualname__", None)
    return loop_name == f"GenerationMixin.{SAMPLE_METHOD}" and getattr(
        model_class, "_supports_attention_backend", False
    )


def run_prefill(model: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, generation_config, model_kwargs)


def get_pad_token(generation_config: Any) -> int | None:
    token = generation_config._pad_token_tensor
    return None if token is None else int(token)


def get_attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def is_config(value: Any) -> bool:
    return hasattr(type(value), "sub_configs")


def copy_config(config: Any, attention_implementation: str) -> Any:
    """Return a shallow copy. The public setter would also change the sub-configs, which the copy shares."""
    config = copy.copy(config)
    vars(config)["_attn_implementation_internal"] = attention_implementation
    return config


def unwrap_hub_function(function: Any) -> Any:
    """Return the function inside the module with which the `kernels` package makes it replaceable, or `function`."""
    forward = type(function).forward if isinstance(function, Module) else None
    if inspect.isfunction(forward) and forward.__globals__.get("__name__", "").startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def is_noop_hook(hook: Any) -> bool:
    """Return whether a forward hook is one that transformers leaves registered, and does nothing while decoding."""
    module_name, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return module_name == "transformers.utils.output_capturing" or (
        module_name == "transformers.modeling_utils" and name == "make_inputs_require_grads"
    )
