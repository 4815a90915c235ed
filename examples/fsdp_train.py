"""Trains a small GPT-2 under FSDP2 on streamed raw text. Run it again and it goes on, on any number of ranks.

python examples/demo_corpus.py
torchrun --nproc_per_node 2 examples/fsdp_train.py --steps 100
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from datasets import load_dataset
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import samestep

GLOBAL_BATCH, MICRO_BATCH = 12, 2


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("out-fsdp"))
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    sizes = GPT2Config(vocab_size=512, n_positions=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(sizes)
    for module in (*model.transformer.h, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    texts = load_dataset("json", data_files="corpus/code/*.jsonl", split="train", streaming=True)
    tokens = samestep.tokenize(texts, "corpus/tokenizer")
    accumulation = max(1, GLOBAL_BATCH // (MICRO_BATCH * dist.get_world_size()))
    loader = samestep.Loader(tokens, MICRO_BATCH, grad_accum_steps=accumulation, pack=samestep.Pack(64), repeat=True)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    # torch writes .metadata last, so a checkpoint that a kill has cut short is passed over.
    if saved := sorted(options.output.glob("step-*/.metadata")):
        dcp.load(loaded := state(), checkpoint_id=saved[-1].parent)  # Moves the loader too.
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    batches = iter(loader)
    while loader.step < options.steps:
        for _ in range(accumulation):
            batch = {name: values.to(model.device) for name, values in next(batches).items()}
            loss = model(**batch, use_cache=False).loss
            (loss * loader.loss_weight / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {loader.step}: position {loader.position}, loss {loss.item():.4f}")
        if loader.step % options.save_every == 0:
            dcp.save(state(), checkpoint_id=options.output / f"step-{loader.step:09}")
    loader.close()
    return loader.state_dict()


if __name__ == "__main__":
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
