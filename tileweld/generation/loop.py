"""Greedy search and sampling, with the calls to processors, criteria and streamers that transformers' loop makes.

The next step, with any captured processors, is launched speculatively, before the host checks whether to stop. It
writes only static buffers, so nothing has to be undone.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tileweld.generation.graphs import block_capture
from tileweld.generation.request import Request
from tileweld.generation.session import Session


def run_loop(
    session: Session,
    request: Request,
    input_ids: Tensor,
    logits: Tensor,
    stopping_criteria: Any,
    config: Any,
    streamer: Any,
) -> Any:
    """Return the result of `generate`, given the float32 `logits` that follow the prompt."""
    from transformers.generation import GenerateDecoderOnlyOutput

    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    selection, values, is_processed = session.selection, logits, False
    pads_sequences = len(input_ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    max_length, vocabulary_size = stopping_criteria.max_length or math.inf, logits.shape[1]
    # A user's criterion can change the last token, and a step on an invalid token raises an error.
    can_speculate = not _has_user_code(stopping_criteria) and (
        not pads_sequences or 0 <= request.pad_token < vocabulary_size
    )
    updates_cache = _has_user_code(
        [*selection.processors, *stopping_criteria, *([] if streamer is None else [streamer])]
    )
    is_finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    while True:
        with block_capture():
            if not is_processed:
                all_logits = None if all_logits is None else (*all_logits, values)
                scores, values = selection.process_logits(input_ids, values)
                all_scores = None if all_scores is None else (*all_scores, scores)
            tokens = torch.multinomial(values, 1).squeeze(1) if selection.do_sample else values
            if pads_sequences:
                tokens.masked_fill_(is_finished, request.pad_token)
            remaining_step_count = max_length - input_ids.shape[1] - 1
            if is_speculative := can_speculate and remaining_step_count > 0 and not session.is_at_position_limit:
                session.start_step(tokens, vocabulary_size, remaining_step_count)
            elif remaining_step_count <= 0:
                session.close()  # before the wait, so that its host time overlaps with the last step
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            is_finished = torch.logical_or(is_finished, stopping_criteria(input_ids, all_scores))
            host_is_finished = is_finished.to("cpu", non_blocking=True)
            host_tokens = None if streamer is None else tokens.to("cpu", non_blocking=True)
            copy_event = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        if copy_event is not None:
            copy_event.synchronize()
        with block_capture():
            if host_tokens is not None:
                streamer.put(host_tokens.clone())  # it may keep the tensor, which must then not be pinned
            if host_is_finished.all():
                session.close()  # another thread may use the cache as soon as the stream ends
                if streamer is not None:
                    streamer.end()
                break
            if not is_speculative:
                session.start_step(input_ids[:, -1], vocabulary_size, max(remaining_step_count, 1))
            values, is_processed = session.finish_step(updates_cache)
    if not config.return_dict_in_generate:
        return input_ids
    outputs = {"sequences": input_ids, "scores": all_scores, "logits": all_logits, request.cache_name: request.cache}
    return GenerateDecoderOnlyOutput(**outputs)


def _has_user_code(callbacks: Iterable[Any]) -> bool:
    return any(not type(callback).__module__.startswith("transformers.") for callback in callbacks)
