"""A DeepSpeed script that has never heard of samestep. Each rank writes the numbers that it trained on."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
from deepspeed import initialize
from toy import Rows, Toy

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

if __name__ == "__main__":
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--own-loader", action="store_true")
    args = parser.parse_args()
    launched_as = args.local_rank

    teacher = initialize(args=args, model=Toy())[0]  # It has the same config, and never trains.
    engine, _, loader, _ = initialize(args=args, model=Toy(), training_data=Rows())
    engine.load_checkpoint("checkpoints")
    assert (len(loader.dataset), loader.batch_size) == (50, 2)
    loader.data_sampler.set_epoch(0)
    if args.own_loader:
        loader = torch.utils.data.DataLoader(Rows(), 2)
    for batch in deepspeed.utils.RepeatingLoader(loader):
        engine.backward(engine(**batch)["loss"])
        engine.step()
        if engine.global_steps == args.steps:
            break
    engine.save_checkpoint("checkpoints")
    Path(f"rank{engine.global_rank}.json").write_text(json.dumps({"seen": Toy.seen, "local_rank": launched_as}))
    torch.distributed.destroy_process_group()
