import gc
import sys
from pathlib import Path

import transformers
from common import ACCUMULATION, ROWS, model, trains_on
from datasets import Dataset

gc.freeze()
if "--trl" in sys.argv:
    from trl import SFTConfig as Arguments
    from trl import SFTTrainer as Stock

    more = {"processing_class": transformers.AutoTokenizer.from_pretrained("../tokenizer")}
    more["train_dataset"] = Dataset.from_list([{"text": "w1"}])
else:
    Arguments, Stock, more = transformers.TrainingArguments, transformers.Trainer, {"train_dataset": ROWS}


class Trainer(Stock):
    def __init__(self, settings):
        Stock.__init__(self, model(), settings, **more)

    def training_step(self, model, inputs, *args):
        trains_on(self.state.global_step, inputs)
        return super().training_step(model, inputs, *args)


sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ACCUMULATION, "max_steps": 8}
args = Arguments("out", use_cpu=True, bf16=False, disable_tqdm=True, save_steps=3, **sizes)
Trainer(args).train(resume_from_checkpoint=Path("out/checkpoint-3").exists() and "out/checkpoint-3")
