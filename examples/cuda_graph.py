"""Runs a patched BERT in a CUDA graph while a second stream uploads the next batch: python -m examples.cuda_graph"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModel, BertConfig, BertModel

import tileweld as tw


def run_pipelined(encode: Callable[[Tensor], Tensor], batches: Tensor) -> tuple[Tensor, float]:
    """Return `encode` of each batch, and the elapsed seconds. `batches` must be pinned for the copies to overlap."""
    compute_stream, upload_stream = torch.cuda.current_stream(), torch.cuda.Stream()
    static_ids = batches[0].cuda()  # a graph always reads and writes the same memory
    upload_stream.wait_stream(compute_stream)
    with torch.cuda.stream(upload_stream):
        encode(static_ids)  # warm-up: compile and autotune before the capture
    compute_stream.wait_stream(upload_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        static_output = encode(static_ids)

    results = torch.empty(len(batches), *static_output.shape, dtype=static_output.dtype, pin_memory=True)
    staging_buffer, staging_free_event = torch.empty_like(static_ids), torch.cuda.Event()
    torch.cuda.synchronize()
    start = time.perf_counter()
    staging_free_event.record(compute_stream)
    for batch, result in zip(batches, results, strict=True):
        upload_stream.wait_event(staging_free_event)  # does not wait for the previous batch's graph
        with torch.cuda.stream(upload_stream):
            staging_buffer.copy_(batch, non_blocking=True)
        compute_stream.wait_stream(upload_stream)
        static_ids.copy_(staging_buffer)
        staging_free_event.record(compute_stream)
        graph.replay()
        result.copy_(static_output, non_blocking=True)
    torch.cuda.synchronize()
    return results, time.perf_counter() - start


@torch.inference_mode()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="Hub name or directory (default: BERT-base with random weights)")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("this example needs a GPU")

    model = AutoModel.from_pretrained(options.model) if options.model else BertModel(BertConfig())
    model = model.to("cuda", torch.bfloat16).eval()
    print(tw.patch(model))

    def encode(ids: Tensor) -> Tensor:
        return model(input_ids=ids).last_hidden_state.mean(1)

    batches = torch.randint(model.config.vocab_size, (100, options.batch, options.length)).pin_memory()
    results, elapsed_seconds = run_pipelined(encode, batches)
    max_difference = (results - torch.stack([encode(batch.cuda()) for batch in batches]).cpu()).abs().max()
    print(f"{elapsed_seconds / len(batches) * 1e3:.2f} ms per batch; maximum difference from eager: {max_difference}")


if __name__ == "__main__":
    main()
