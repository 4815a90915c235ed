"""Trains a small language model under DeepSpeed. All about the data is in the config's "samestep" section.

    python examples/demo_corpus.py
    deepspeed examples/deepspeed_train.py --deepspeed_config configs/pretrain.json

Start it again, on any number of ranks that divides the batch, and it goes on from its last checkpoint. If the sources
hold rows out, as these do, it also prints each source's training and validation loss.
"""

import argparse
import hashlib

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import samestep

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
parser.add_argument("--checkpoints", default="checkpoints")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--eval-every", type=int, default=10)
parser.add_argument("--vocabulary", type=int, default=512)
args = parser.parse_args()

torch.manual_seed(0)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=args.vocabulary, use_cache=False, **shape))

engine, _, loader, _ = samestep.deepspeed.initialize(args=args, model=model)
engine.load_checkpoint(args.checkpoints)  # Moves the loader too. Does nothing if there is no checkpoint yet.
loader.device = engine.device

batches = iter(loader)
while engine.global_steps < args.steps:
    samples, losses = hashlib.sha256(), []
    for _ in range(engine.gradient_accumulation_steps()):
        batch = next(batches)
        output = engine(**batch)
        loader.record_loss(output.logits)
        engine.backward(output.loss)
        engine.step()
        # Only for the line that is printed below.
        samples.update(loader.gather(batch["input_ids"]).cpu().numpy().tobytes())
        losses += loader.gather([output.loss.item()] * len(batch["input_ids"]))
    if engine.global_steps % args.save_every == 0:
        engine.save_checkpoint(args.checkpoints)
    if engine.global_rank == 0:
        digest, mean = samples.hexdigest()[:12], sum(losses) / len(losses)
        print(f"step {engine.global_steps} samples {digest} loss {mean:.6f}", flush=True)
    if loader.has_validation and engine.global_steps % args.eval_every == 0:
        validation = samestep.deepspeed.evaluate(engine)
        for kind, figures in (("training", loader.losses()), ("validation", validation)):
            if engine.global_rank == 0:
                print(kind, "loss:", *(f"{name} {loss:.4f}" for name, loss in figures.items()), flush=True)

loader.close()
torch.distributed.destroy_process_group()
