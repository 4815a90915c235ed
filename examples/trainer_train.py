"""Trains a small GPT-2 with Trainer on the raw text that a config names. Run it again and it goes on.

    python examples/demo_corpus.py
    python examples/trainer_train.py --output_dir out --max_steps 100 --save_steps 20 --samestep configs/trainer.json
    torchrun --nproc_per_node 2 examples/trainer_train.py --output_dir out-zero --max_steps 100 --save_steps 20 \\
        --deepspeed configs/trainer_deepspeed.json

It takes all of Trainer's arguments. Without a GPU, add --use_cpu.
"""

from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, TrainingArguments, set_seed

from samestep.transformers import Trainer


def main(argv=None):
    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("--samestep", help="a samestep config, if there is no DeepSpeed config with that section")
    args, options = parser.parse_args_into_dataclasses(argv)

    set_seed(args.seed)
    sizes = GPT2Config(vocab_size=512, n_positions=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(sizes)

    trainer = Trainer(model=model, args=args, samestep=options.samestep)
    trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    main().end()
