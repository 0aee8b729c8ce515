"""The work between a step's logits and the random draw, and when a CUDA graph of it can be replayed."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

# These depend only on the scores and on scalar attributes.
_STATELESS_PROCESSORS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")
_PROCESSOR_MODULE = "transformers.generation.logits_process"
_MAX_EOS_TOKENS = 8  # for more, `torch.isin` may synchronize with the host


class Selection:
    """A call's logits processors, then softmax or argmax. For top-p, their host time exceeds a step's GPU time."""

    def __init__(self, processors: Any, config: Any) -> None:
        self.processors, self.do_sample = processors, bool(config.do_sample)
        descriptions = list(map(_describe_processor, processors))
        returns_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        self._descriptions = None if returns_scores or None in descriptions else descriptions

    def process_logits(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores, and then the probabilities if it samples, or else the tokens."""
        scores = self.processors(input_ids, logits)
        return scores, scores.softmax(-1) if self.do_sample else scores.argmax(-1)

    def get_graph_key(self, length: int) -> Hashable | None:
        """Return a key that is equal where `process_logits` launches the same kernels, or None if that is unknown."""
        if self._descriptions is None:
            return None
        return self.do_sample, *((key, length < min_length) for key, min_length in filter(None, self._descriptions))


def _describe_processor(processor: Any) -> tuple[Hashable, int] | None:
    """Return the processor's settings, and the length below which it suppresses the end of a sequence."""
    call, name = type(processor).__call__, type(processor).__name__
    if getattr(call, "__module__", None) != _PROCESSOR_MODULE or call.__qualname__ != f"{name}.__call__":
        return None
    if name in _STATELESS_PROCESSORS:
        settings = tuple(vars(processor).values())
        return ((name, settings), 0) if all(isinstance(value, int | float) for value in settings) else None
    if name == "MinLengthLogitsProcessor":
        min_length = processor.min_length
    elif name == "MinNewTokensLengthLogitsProcessor":
        min_length = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return None
    eos_tokens = processor.eos_token_id.flatten().tolist()
    return ((name, *eos_tokens), min_length) if len(eos_tokens) <= _MAX_EOS_TOKENS else None
