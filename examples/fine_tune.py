"""Fine-tunes a patched language model with the Hugging Face Trainer: python -m examples.fine_tune OUTPUT_DIRECTORY"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import tileweld as tw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="directory in which to save the model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="Hub name or directory")
    parser.add_argument("--text", type=Path, help="training text file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length={options.length}")
    dataset = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(tw.patch(model, keep_logits=False))  # the only Tileweld-specific line

    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=2,
        bf16=torch.cuda.is_available(),
        logging_steps=10,
        save_strategy="no",
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    trainer.save_model()  # an ordinary checkpoint, which loads without Tileweld
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
