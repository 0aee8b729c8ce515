"""The methods that a patched model's class gets, which `generate` calls after it has prepared its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileweld.compat import transformers_internals
from tileweld.dispatch.records import FallbackCall, record_call
from tileweld.generation.graphs import block_capture
from tileweld.generation.loop import run_loop
from tileweld.generation.request import read_request
from tileweld.generation.selection import Selection
from tileweld.generation.session import Session


def make_generation_methods(original: Any, is_patched: Callable[[Any], bool]) -> dict[str, Any]:
    """Return the methods for a subclass of `original`, by name."""
    if not transformers_internals.uses_attention_interface(original):
        return {}

    def make_method(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(original, name))  # `generate` reads the signature
        def run_search(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            run_original = functools.partial(getattr(original, name), model, *args, **kwargs)
            if not is_patched(model):
                return run_original()
            if name == transformers_internals.SAMPLE_METHOD:
                return _run_sample(run_original, model, *args, **kwargs)
            return _run_fallback(run_original, f"it uses {transformers_internals.OTHER_SEARCH_METHODS[name]}")

        return run_search

    names = transformers_internals.SAMPLE_METHOD, *transformers_internals.OTHER_SEARCH_METHODS
    return {name: make_method(name) for name in names}


def _run_fallback(run_original: Callable[[], Any], reason: str) -> Any:
    record_call(FallbackCall("generate", reason))
    with block_capture():
        return run_original()


def _run_sample(
    run_original: Callable[[], Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    reason = "synced_gpus is set" if synced_gpus else None
    try:
        if reason is None:
            with block_capture():
                request = read_request(model, input_ids, generation_config, model_kwargs)
                session = Session(model, input_ids, request, Selection(logits_processor, generation_config))
    except NotImplementedError as error:
        reason = str(error)
    if reason is not None:
        return _run_fallback(run_original, reason)
    with block_capture():
        logits = transformers_internals.run_prefill(model, input_ids, generation_config, model_kwargs).logits
        logits = logits[:, -1].to(torch.float32, copy=True)
    try:
        return run_loop(session, request, input_ids, logits, stopping_criteria, generation_config, streamer)
    finally:
        with block_capture():
            session.close()
