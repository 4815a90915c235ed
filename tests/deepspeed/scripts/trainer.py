"""A Trainer script that has never heard of samestep: `trainer.py CLASS CONFIG [CHECKPOINT]`."""

import atexit
import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
from accelerate.utils import DummyOptim
from toy import Rows, Toy
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class OwnArguments(Seq2SeqTrainer):
    def __init__(self, settings, **others):
        assert not hasattr(self, "args"), "__init__ runs once"
        super().__init__(args=settings, **others)


class OwnLoop(Trainer):
    def _inner_training_loop(self, **_):
        engine, _ = self.accelerator.prepare(self.model, DummyOptim(self.model.parameters()))
        for batch in torch.utils.data.DataLoader(Rows(), 2):
            self.accelerator.backward(engine(**batch)["loss"])


name, config, *checkpoint = sys.argv[1:]
settings = Seq2SeqTrainingArguments(
    "checkpoints",
    use_cpu=True,
    deepspeed=config,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=json.loads(Path(config).read_text())["gradient_accumulation_steps"],
    learning_rate=0.05,
    max_steps=8,
    save_steps=5,
    disable_tqdm=True,
)
kind = globals()[name]
trainer = kind(**{"settings" if kind is OwnArguments else "args": settings}, model=Toy(), train_dataset=Rows())
assert isinstance(trainer, kind)
trainer.train(resume_from_checkpoint=checkpoint[0] if checkpoint else None)
Path(f"rank{settings.process_index}.json").write_text(json.dumps({"seen": Toy.seen}))
torch.distributed.destroy_process_group()
# The engine keeps gloo's threads alive, and they can abort a process while the interpreter shuts down.
atexit.register(os._exit, 0)
