"""Fine-tunes SmolLM2 on the conversations that a config names. Run it again, on any number of ranks, and it goes on.

    python examples/demo_corpus.py
    torchrun --nproc-per-node 2 examples/chat_finetune.py --samestep configs/chat.json --output_dir checkpoints/chat \\
        --num_train_epochs 3 --per_device_train_batch_size 2 --save_steps 100

Each line of the files is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}, ...]}.
On another number of ranks, change the batch size or the accumulation so that a step keeps its size.
It takes all of Trainer's arguments. Without a GPU, add --use_cpu.
"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, TrainingArguments

from samestep.transformers import Trainer


def main(argv=None):
    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("--samestep", help="a samestep config, if there is no DeepSpeed config with that section")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, options = parser.parse_args_into_dataclasses(argv)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = Trainer(model=model, args=args, samestep=options.samestep)
    trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    main().end()
