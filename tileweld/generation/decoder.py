"""The static buffers of one batch size and cache capacity, and the graph of the step that reads them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.generation import graphs
from tileweld.generation.attention import DecodeCache, DecodeMask
from tileweld.generation.selection import Selection
from tileweld.generation.step import LayerLayout, StepModel
from tileweld.ops.decode_attention import decode_attention

_MAX_SELECTION_GRAPHS = 2  # one call needs two if it has a minimum length


class StepResult(NamedTuple):
    values: Tensor  # float32 logits or, if `is_processed`, the second result of `Selection.process_logits`
    is_processed: bool


class _SelectionGraph(NamedTuple):
    graph: graphs.Graph
    output: Tensor
    selection: Selection  # the graph reads the tensors of its processors


class LayerShape(NamedTuple):
    layout: LayerLayout
    window: int | None  # of the layer of transformers' cache, which drops older keys
    capacity: int


class DecoderShape(NamedTuple):
    batch_size: int
    layers: tuple[LayerShape, ...]

    def get_cache_bytes(self) -> int:
        return self.batch_size * sum(
            2 * kv_head_count * head_dim * dtype.itemsize * capacity
            for (kv_head_count, head_dim, dtype), _, capacity in self.layers
        )


class Decoder(DecodeCache):
    """Serves one call at a time. Rows beyond the call's batch decode arbitrary tokens, whose logits nothing reads."""

    def __init__(self, shape: DecoderShape, vocabulary_size: int, device: torch.device, applies_softcap: bool) -> None:
        self.shape, self.device, batch_size = shape, device, shape.batch_size
        windows = list(dict.fromkeys(layer.window for layer in shape.layers))
        # One launch increments the position ids, the write index of each kind of layer, and the length.
        self._counters = torch.zeros(batch_size + len(windows) + 1, dtype=torch.int64, device=device)
        super().__init__(self._counters[-1], applies_softcap)
        self._position_ids = self._counters[:batch_size, None]
        self._positions = dict(zip(windows, self._counters[batch_size:-1], strict=True))
        self._starts = {window: self._counters.new_zeros(batch_size) for window in windows}
        self._tokens = self._counters.new_zeros(batch_size, 1)
        self._logits = torch.empty(batch_size, vocabulary_size, dtype=torch.float32, device=device)
        self._layer_buffers: list[list[Tensor]] = []  # the keys and the values of each layer
        self._loaded_lengths: list[int] = []
        self._row_count = self._total_length = 0  # at `load`
        self._step_end_event: torch.cuda.Event | None = None
        self._result = StepResult(self._logits, is_processed=False)
        self.graph: graphs.Graph | None = None
        self.selection_graphs: dict[Hashable, _SelectionGraph] = {}
        self.eager_step_count = 0

    def load(self, layers: Sequence[Any], position_ids: Tensor, padding_lengths: Tensor) -> int:
        """Copy the `layers` of transformers' cache, and return how many steps fit after them."""
        row_count = len(padding_lengths)
        length = self._total_length = layers[0].get_seq_length()
        self._row_count, self._loaded_lengths = row_count, [layer.keys.shape[2] for layer in layers]
        for index, (layer, (layout, _, capacity)) in enumerate(zip(layers, self.shape.layers, strict=True)):
            if index == len(self._layer_buffers):
                shape = self.shape.batch_size, layout.kv_head_count, capacity, layout.head_dim
                self._layer_buffers.append([layer.keys.new_empty(shape, dtype=layout.dtype) for _ in range(2)])
            # Replacing each layer at once frees it, so the two caches never both exist whole.
            keys, values = (buffer[:row_count, :, : layer.keys.shape[2]] for buffer in self._layer_buffers[index])
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        self._counters.zero_()
        self._position_ids[:row_count] = position_ids
        self.length.fill_(length)
        layer_lengths = list(zip(self.shape.layers, self._loaded_lengths, strict=True))
        for window, loaded_length in {layer.window: count for layer, count in layer_lengths}.items():
            self._positions[window].fill_(loaded_length)
            self._starts[window].fill_(loaded_length)[:row_count] = padding_lengths - (length - loaded_length)
        return min(layer.capacity - loaded_length for layer, loaded_length in layer_lengths)

    def store(self, layers: Sequence[Any], step_count: int, should_copy: bool) -> None:
        """Give `layers` the loaded keys and those of `step_count` steps. They are views, or copies."""
        self._wait_for_step()
        for layer, shape, buffers, length in zip(
            layers, self.shape.layers, self._layer_buffers, self._loaded_lengths, strict=True
        ):
            start, stop = 0, length + step_count
            if shape.window is not None:
                start, layer.cumulative_length = max(stop - shape.window + 1, 0), self._total_length + step_count
            views = (buffer[: self._row_count, :, start:stop] for buffer in buffers)
            layer.keys, layer.values = (view.clone() if should_copy else view for view in views)

    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor, mask: DecodeMask, **options: Any) -> Tensor:
        cache_window = self.shape.layers[layer_index].window
        window = min(filter(None, (mask.window, cache_window)), default=None)
        positions, starts = self._positions[cache_window], self._starts[cache_window]
        keys, values = self._layer_buffers[layer_index]
        return decode_attention(q, k, v, keys, values, positions, starts=starts, window=window, **options)

    def run_step(self, model: StepModel) -> None:
        self._logits.copy_(model.compute_logits(self._tokens, self._position_ids, self))
        self._counters += 1

    def capture_selection(self, selection: Selection, key: Hashable, length: int) -> None:
        """Try to add a graph of `selection` on the step's logits, for sequences of `length` tokens."""
        if key in self.selection_graphs:
            return
        output = torch.empty_like(self._logits if selection.do_sample else self._tokens[:, 0])
        input_ids = torch.empty(len(output), length, dtype=torch.int64, device="meta")

        def process_logits() -> None:
            output.copy_(selection.process_logits(input_ids, self._logits)[1])

        if (graph := graphs.try_capture(process_logits, self.device)) is not None:
            entries = [*self.selection_graphs.items(), (key, _SelectionGraph(graph, output, selection))]
            self.selection_graphs = dict(entries[-_MAX_SELECTION_GRAPHS:])

    def start_step(self, tokens: Tensor, selection_key: Hashable, get_model: Callable[[], StepModel]) -> None:
        self._tokens[: self._row_count, 0] = tokens
        self._result = StepResult(self._logits, is_processed=False)
        if self.graph is None:
            self.run_step(get_model())
            self.eager_step_count += 1
        elif (entry := self.selection_graphs.get(selection_key)) is None:
            self._step_end_event = self.graph.launch()
        else:
            self._step_end_event, self._result = (
                self.graph.launch(entry.graph),
                StepResult(entry.output, is_processed=True),
            )

    def finish_step(self) -> StepResult:
        self._wait_for_step()
        return StepResult(self._result.values[: self._row_count].clone(), self._result.is_processed)

    def _wait_for_step(self) -> None:
        """Make the current stream wait. The host does not."""
        if self._step_end_event is not None:
            self._step_end_event.wait(torch.cuda.current_stream(self.device))
            self._step_end_event = None
