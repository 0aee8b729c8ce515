"""Reads the arguments that `generate` has prepared, and rejects those that the decode loop does not support."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.compat import transformers_internals
from tileweld.compat.dispatch_state import get_dispatch_mode_count
from tileweld.compat.function_modes import get_mode_fallback_reason, is_function_mode_enabled
from tileweld.compat.modules import has_global_hooks
from tileweld.dispatch.operator import KERNEL_DEVICE_TYPE
from tileweld.hardware.properties import get_gpu_fallback_reason

_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it
_SUPPORTED_ARGUMENTS = frozenset(
    (*_CACHE_NAMES, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer")
)
_PHI_MODULES = ("transformers.models.phi3.",)


class Request(NamedTuple):
    cache_name: str
    cache: Any  # a `DynamicCache`
    padding_lengths: Tensor  # [batch]
    last_position_ids: Tensor  # of the prompt; [batch or 1, 1]
    steps_to_position_limit: int | None
    pad_token: Any  # an int, if sequences are padded


def read_request(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Request:
    _check_environment(input_ids)
    _check_methods(model, generation_config.max_length)
    for name in ("output_attentions", "output_hidden_states", "is_assistant"):
        if getattr(generation_config, name, None):
            raise NotImplementedError(f"{name} is set")
    for name, value in model_kwargs.items():
        if name not in _SUPPORTED_ARGUMENTS and value is not None and value is not False:
            raise NotImplementedError(f"generate passes {name} to the model")
    cache_name = next((name for name in _CACHE_NAMES if name in model_kwargs), "")
    cache, position_ids = model_kwargs.get(cache_name), model_kwargs.get("position_ids")
    if cache is None or not model_kwargs["use_cache"]:
        raise NotImplementedError("generate uses no cache")
    _check_cache(cache)
    if position_ids is None or position_ids.ndim != 2 or position_ids.device != input_ids.device:
        raise NotImplementedError(f"position_ids is not a [batch, length] tensor on {input_ids.device}")
    prompt = input_ids if model_kwargs.get("inputs_embeds") is None else model_kwargs["inputs_embeds"]
    padding_lengths = _get_padding_lengths(model_kwargs.get("attention_mask"), prompt, cache.get_seq_length())
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    step_count = limit and limit - 1 - int(position_ids[:, -1].max())
    pad_token = transformers_internals.get_pad_token(generation_config)
    return Request(cache_name, cache, padding_lengths, position_ids[:, -1:], step_count, pad_token)


def _check_environment(input_ids: Tensor) -> None:
    if torch.compiler.is_compiling() or get_dispatch_mode_count():
        raise NotImplementedError("a tracer or a TorchDispatchMode is active")
    if input_ids.device.type != KERNEL_DEVICE_TYPE:
        raise NotImplementedError(f"input_ids is on {input_ids.device.type}")
    if reason := get_gpu_fallback_reason(input_ids.device):
        raise NotImplementedError(reason)
    if is_function_mode_enabled() and (reason := get_mode_fallback_reason()):
        raise NotImplementedError(reason)
    if has_global_hooks():
        raise NotImplementedError("a global module hook is registered")
    if not len(input_ids):
        raise NotImplementedError("input_ids is empty")


def _check_methods(model: Any, max_length: int) -> None:
    from transformers import GenerationMixin
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for name in transformers_internals.REPLACED_METHODS:
        owners = [owner for owner in (model, *type(model).__mro__) if name in vars(owner)]
        functions = [vars(owner)[name] for owner in owners]
        # Phi-3 overrides a method only to rebuild its cache when the sequence exceeds this length.
        if max_length <= (getattr(model.config, "original_max_position_embeddings", None) or 0):
            functions = [function for function in functions if not _is_defined_in(function, _PHI_MODULES)]
        if not all(_is_defined_in(function, (GenerationMixin.__module__, "tileweld.")) for function in functions):
            raise NotImplementedError(f"{name} is overridden")
    implementation = transformers_internals.get_attention_implementation(model.config)
    function = ALL_ATTENTION_FUNCTIONS.get(implementation)
    if implementation != "eager" and not _is_defined_in(function, ("transformers.integrations.",)):
        raise NotImplementedError(f"the attention implementation {implementation!r} is not one of transformers' own")


def _is_defined_in(function: Any, module_prefixes: tuple[str, ...]) -> bool:
    """Also accept transformers' decorator that renames arguments."""
    module_name = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    if module_name == "transformers.utils.deprecation":
        return _is_defined_in(function.__wrapped__, module_prefixes)
    return module_name.startswith(module_prefixes)


def _check_cache(cache: Any) -> None:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    if type(cache) is not DynamicCache:
        raise NotImplementedError(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise NotImplementedError("the cache is offloaded")
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise NotImplementedError(f"the cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise NotImplementedError("the cache records its past states")


def _get_padding_lengths(mask: Tensor | None, prompt: Tensor, cached_length: int) -> Tensor:
    if mask is None:
        return torch.zeros(len(prompt), dtype=torch.int64, device=prompt.device)
    # `prompt` either includes the cached tokens or follows them.
    lengths = prompt.shape[1], cached_length + prompt.shape[1]
    if (
        mask.device != prompt.device
        or len(mask) != len(prompt)
        or mask.shape[1] not in lengths
        or mask.shape[1] <= cached_length
    ):
        raise NotImplementedError(f"attention_mask of shape {list(mask.shape)} does not match the cache and the prompt")
    is_padding = mask == 0
    if (is_padding[:, 1:] > is_padding[:, :-1]).any():
        raise NotImplementedError("attention_mask has padding after a token")
    return is_padding.sum(1)
