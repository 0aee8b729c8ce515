"""Chats with a patched model and streams its replies: python -m examples.chat"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import tileweld as tw


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub name or directory")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    options = parser.parse_args(arguments)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    tw.patch(model)

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages, cache, cached_ids = [], DynamicCache(config=model.config), []
    print("Type one message per line. Ctrl-D ends the chat.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
        prompt_ids = inputs["input_ids"][0].tolist()
        if prompt_ids[: len(cached_ids)] != cached_ids:  # the template can tokenize an earlier reply differently
            cache = DynamicCache(config=model.config)
        start_time = time.perf_counter()
        (output,) = model.generate(
            **inputs, past_key_values=cache, streamer=streamer, max_new_tokens=options.max_new_tokens
        )
        cached_ids, reply_ids = output[:-1].tolist(), output[len(prompt_ids) :]
        print(f"({len(reply_ids) / (time.perf_counter() - start_time):.0f} tokens per second)", file=sys.stderr)
        messages.append({"role": "assistant", "content": tokenizer.decode(reply_ids, skip_special_tokens=True)})


if __name__ == "__main__":
    main()
