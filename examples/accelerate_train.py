"""Trains a small GPT-2 with Accelerate on streamed raw text. Run it again and it goes on, on any number of ranks.

python examples/demo_corpus.py
accelerate launch --config_file configs/accelerate.yaml examples/accelerate_train.py --steps 100

Without GPUs, set ACCELERATE_USE_CPU=true.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_dataset
from transformers import GPT2Config, GPT2LMHeadModel

import samestep

GLOBAL_BATCH, MICRO_BATCH = 12, 2


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("out-accelerate"))
    options = parser.parse_args(argv)

    accelerator = Accelerator()
    accelerator.gradient_accumulation_steps = max(1, GLOBAL_BATCH // (MICRO_BATCH * accelerator.num_processes))
    set_seed(0)
    sizes = GPT2Config(vocab_size=512, n_positions=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    texts = load_dataset("json", data_files="corpus/code/*.jsonl", split="train", streaming=True)
    tokens = samestep.tokenize(texts, "corpus/tokenizer")
    loader = samestep.Loader(tokens, MICRO_BATCH, pack=samestep.Pack(64), repeat=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if saved := sorted(options.output.glob("step-*")):
        accelerator.load_state(saved[-1])

    losses, batches = {}, iter(loader)
    while loader.step < options.steps:
        batch = next(batches)
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            losses[loader.step] = loss.item()
            accelerator.print(f"step {loader.step}: position {loader.position}, loss {loss.item():.4f}")
            if loader.step % options.save_every == 0:
                # Renamed once it is whole, so that a kill during the save leaves the last checkpoint the latest.
                accelerator.save_state(options.output / "unfinished")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    (options.output / "unfinished").rename(options.output / f"step-{loader.step:09}")
    loader.close()
    return accelerator, losses


if __name__ == "__main__":
    main()[0].end_training()
