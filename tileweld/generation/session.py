"""The decode steps of one `generate` call, and the decoders that a model keeps between calls."""

import functools
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from tileweld.compat.dispatch_state import get_fp32_precision
from tileweld.dispatch.key import get_autocast_dtype
from tileweld.generation import graphs
from tileweld.generation.decoder import Decoder, DecoderShape, LayerShape, StepResult
from tileweld.generation.request import Request
from tileweld.generation.selection import Selection
from tileweld.generation.signature import ModelSignature
from tileweld.generation.step import LayerLayout, StepModel
from tileweld.planning.plan_cache import make_plan_cache
from tileweld.sizes import next_power_of_two, round_up

MAX_IDLE_DECODERS = 8  # per model; also the number of trial results
_IDLE_MEMORY_FRACTION = 1 / 32  # of the GPU's memory, for the caches of a model's idle decoders
_IDLE_CPU_BYTES = 2**30
_CAPACITY_STEP = 256
_BATCH_STEP = 16

_plan_versions = make_plan_cache()  # it is cleared with the plans, whose launches a graph holds


class _DecoderPool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle_decoders: list[tuple[Hashable, Decoder]] = []  # the most recently used is last
        self.trial_results: dict[Hashable, list[LayerLayout] | str] = {}  # a string is why the model is unsupported
        self.last_graph: graphs.Graph | None = None  # keeps the memory pool for the next capture

    def take_decoder(self, key: Hashable, shape: DecoderShape) -> Decoder | None:
        with self.lock:
            for index, (other_key, decoder) in enumerate(self.idle_decoders):
                if decoder.shape == shape and other_key == key:
                    return self.idle_decoders.pop(index)[1]
        return None

    def add_decoder(self, key: Hashable, decoder: Decoder) -> None:
        with self.lock:
            idle, max_bytes = self.idle_decoders, get_max_idle_bytes(decoder.device)
            idle.append((key, decoder))
            while len(idle) > MAX_IDLE_DECODERS or sum(other.shape.get_cache_bytes() for _, other in idle) > max_bytes:
                del idle[0]

    def add_trial_result(self, key: Hashable, result: list[LayerLayout] | str) -> None:
        with self.lock:
            self.trial_results = dict([*self.trial_results.items(), (key, result)][-MAX_IDLE_DECODERS:])


_pools: WeakKeyDictionary[Module, _DecoderPool] = WeakKeyDictionary()


def free_decoders(model: Module) -> None:
    _pools.pop(model, None)


def get_max_idle_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        return _IDLE_CPU_BYTES
    return _IDLE_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


def _pad_batch_size(batch_size: int) -> int:
    return min(next_power_of_two(batch_size), round_up(batch_size, _BATCH_STEP))


def _get_settings(input_ids: Tensor) -> Hashable:
    return (
        _plan_versions.get(None) or _plan_versions.insert(None, object()),
        torch.cuda.current_stream(input_ids.device) if input_ids.is_cuda else None,  # it orders the buffers' reuse
        get_autocast_dtype(input_ids),
        get_fp32_precision("cuda", "matmul"),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_inference_mode_enabled(),
    )


class Session:
    """Moves transformers' cache into a decoder at the first step, into another when that is full, and back."""

    def __init__(self, model: Module, input_ids: Tensor, request: Request, selection: Selection) -> None:
        self.selection, self._prompt_length = selection, input_ids.shape[1]
        self._model, self._request, self._device = model, request, input_ids.device
        self._pool = _pools.get(model) or _pools.setdefault(model, _DecoderPool())
        self._signature = ModelSignature(model, self._device)
        self._key = self._signature.value, _get_settings(input_ids)
        self._layouts = self._find_layouts(len(input_ids))
        self._decoder: Decoder | None = None
        self._is_reusable = False  # whether the decoder returns to the pool
        self._step_count = self._loaded_step_count = self._max_step_count = 0  # count finished steps

    @functools.cached_property
    def _step_model(self) -> StepModel:
        return StepModel(self._model, self._request.cache_name)

    def _find_layouts(self, batch_size: int) -> list[LayerLayout]:
        if (result := self._pool.trial_results.get(self._key)) is None:
            try:
                result = self._step_model.find_layouts(_pad_batch_size(batch_size), self._device)
            except NotImplementedError as error:
                result = str(error)
            self._pool.add_trial_result(self._key, result)
        if isinstance(result, str):
            raise NotImplementedError(result)
        return result

    @property
    def _layers(self) -> list[Any]:
        return self._request.cache.layers[: len(self._layouts)]

    @property
    def is_at_position_limit(self) -> bool:
        """Whether the next step is the first that would index past a table of position embeddings."""
        return self._step_count == self._request.steps_to_position_limit

    def start_step(self, tokens: Tensor, vocabulary_size: int, remaining_step_count: float) -> None:
        """Enqueue the step for `tokens`. Unless `finish_step` follows, it has no effect on the cache."""
        if self._step_count == self._max_step_count:
            self.close()
        decoder = self._decoder or self._load_decoder(vocabulary_size, remaining_step_count)
        length = self._prompt_length + self._step_count + 1
        selection_key = self.selection.get_graph_key(length)
        # The first step compiles. After a capture that did not succeed, the intervals double.
        is_capture_step = (self._step_count - self._loaded_step_count).bit_count() <= 1
        if is_capture_step and decoder.eager_step_count and graphs.can_capture(self._device):
            if decoder.graph is None:
                decoder.graph = graphs.try_capture(functools.partial(decoder.run_step, self._step_model), self._device)
                self._pool.last_graph = decoder.graph or self._pool.last_graph
            if decoder.graph is not None and selection_key is not None:
                decoder.capture_selection(self.selection, selection_key, length)
        decoder.start_step(tokens, selection_key, lambda: self._step_model)

    def finish_step(self, updates_cache: bool) -> StepResult:
        """With `updates_cache`, transformers' cache gets views that include the step."""
        assert self._decoder is not None
        self._step_count += 1
        if updates_cache:
            self._decoder.store(self._layers, self._step_count - self._loaded_step_count, should_copy=False)
        return self._decoder.finish_step()

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder is not None:
            decoder.store(self._layers, self._step_count - self._loaded_step_count, should_copy=self._is_reusable)
            if self._is_reusable:
                self._pool.add_decoder(self._key, decoder)

    def _load_decoder(self, vocabulary_size: int, remaining_step_count: float) -> Decoder:
        request, shape = self._request, self._select_shape(remaining_step_count)
        decoder = self._pool.take_decoder(self._key, shape) if self._is_reusable else None
        decoder = decoder or Decoder(shape, vocabulary_size, self._device, self._step_model.applies_softcap)
        position_ids = request.last_position_ids + (self._step_count + 1)
        self._max_step_count = self._step_count + decoder.load(self._layers, position_ids, request.padding_lengths)
        self._decoder, self._loaded_step_count = decoder, self._step_count
        return decoder

    def _select_shape(self, remaining_step_count: float) -> DecoderShape:
        """Round a small cache up, so that later calls reuse its graph. Give a large one little more than it needs."""
        batch_size, layers = len(self._request.padding_lengths), self._layers
        lengths = [layer.keys.shape[2] for layer in layers]
        windows = [layer.sliding_window if layer.is_sliding else None for layer in layers]
        step_count = int(min(remaining_step_count, _CAPACITY_STEP // 2))
        capacities = [max(next_power_of_two(length + step_count), _CAPACITY_STEP) for length in lengths]
        shape = DecoderShape(_pad_batch_size(batch_size), tuple(map(LayerShape, self._layouts, windows, capacities)))
        self._is_reusable = shape.get_cache_bytes() <= get_max_idle_bytes(self._device)
        if self._is_reusable:
            return shape
        step_count = int(min(remaining_step_count, max(_CAPACITY_STEP, max(lengths) // 16)))
        capacities = [round_up(length + step_count, 16) for length in lengths]
        return DecoderShape(batch_size, tuple(map(LayerShape, self._layouts, windows, capacities)))
