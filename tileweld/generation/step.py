"""One decode step of a model, and the trial step that finds the model's cache layout or why it is unsupported."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Module

from tileweld.compat import transformers_internals
from tileweld.compat.capture_check import CaptureCheck
from tileweld.compat.modules import SUBMODULES_KEY
from tileweld.dispatch.key import get_autocast_dtype
from tileweld.generation import attention
from tileweld.generation.attention import DecodeCache, DecodeMask
from tileweld.nn import drop_ins
from tileweld.ops.decode_attention import MAX_HEAD_DIM


class LayerLayout(NamedTuple):
    kv_head_count: int
    head_dim: int
    dtype: torch.dtype


class StepModel:
    """A copy of a model's modules that shares its tensors and selects Tileweld's attention function.

    Changing the model's own config would affect the other threads that use it.
    """

    def __init__(self, model: Any, cache_name: str) -> None:
        attention.register_implementation()
        self.model, self.cache_name = _copy_module(model, {}), cache_name
        # The versions of transformers whose SDPA accepts `softcap` ignore it.
        self.applies_softcap = transformers_internals.get_attention_implementation(model.config) != "sdpa"

    def compute_logits(self, tokens: Tensor, position_ids: Tensor, cache: DecodeCache) -> Tensor:
        """`tokens` and `position_ids` are [batch, 1], and the result is [batch, vocabulary]."""
        inputs = {"input_ids": tokens, "position_ids": position_ids, self.cache_name: cache}
        # The cache handles padding. Given no mask, some models would synchronize to build one or to warn.
        inputs["attention_mask"] = tokens.new_empty(len(tokens), 0, dtype=torch.bool)
        with contextlib.ExitStack() as stack:
            if (dtype := get_autocast_dtype(tokens)) is not None:  # a graph must not read autocast's cached weights
                stack.enter_context(torch.autocast(tokens.device.type, dtype, cache_enabled=False))
            return self.model(**inputs, use_cache=True, return_dict=True).logits[:, -1]

    def find_layouts(self, batch_size: int, device: torch.device) -> list[LayerLayout]:
        """Run a step without attention, and return the layout of each layer of the cache."""
        zeros = torch.zeros(batch_size, 1, dtype=torch.int64, device=device)
        cache = _TrialCache(zeros[0, 0], self.applies_softcap)
        try:
            with CaptureCheck(device):
                self.compute_logits(zeros, zeros, cache)
            for mask in cache.masks:
                mask.check_function()
        except (NotImplementedError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # no kernel's failure is lost, because transformers' loop launches the same ones
            raise NotImplementedError(f"the model's attention is not standard: {error!r}") from error
        if not cache.layouts or list(cache.layouts) != list(range(len(cache.layouts))):
            raise NotImplementedError("some layers of the model have no attention")
        return list(cache.layouts.values())


class _TrialCache(DecodeCache):
    def __init__(self, length: Tensor, applies_softcap: bool) -> None:
        super().__init__(length, applies_softcap)
        self.layouts: dict[int, LayerLayout] = {}
        self.masks: set[DecodeMask] = set()

    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor, mask: DecodeMask, **options: Any) -> Tensor:
        if layer_index in self.layouts:
            raise NotImplementedError(f"the model attends to layer {layer_index} of the cache more than once")
        if k.shape != v.shape or k.shape[2] != 1 or k.shape[3] > MAX_HEAD_DIM or not q.dtype == k.dtype == v.dtype:
            heads = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in (q, k, v))
            raise NotImplementedError(f"decode_attention does not support the q, k and v {heads}")
        self.layouts[layer_index] = LayerLayout(k.shape[1], k.shape[3], k.dtype)
        self.masks.add(mask)
        return q.new_zeros(q.shape)


def _copy_module(module: Module, copies: dict[int, Any]) -> Any:
    if id(module) not in copies:
        copies[id(module)] = object.__new__(drop_ins.Linear if type(module) is nn.Linear else type(module))
        state = vars(copies[id(module)])
        state.update(vars(module))
        children = state[SUBMODULES_KEY].items()
        state[SUBMODULES_KEY] = {
            name: child if child is None else _copy_module(child, copies) for name, child in children
        }
        if transformers_internals.is_config(config := state.get("config")):
            if id(config) not in copies:
                copies[id(config)] = transformers_internals.copy_config(config, attention.IMPLEMENTATION_NAME)
            state["config"] = copies[id(config)]
    return copies[id(module)]
