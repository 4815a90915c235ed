"""It resumes as Accelerate's own examples do."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from common import ACCUMULATION, ROWS, model, trains_on
from torch.utils.data import DataLoader

accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION), model()
loaders = DataLoader(ROWS, shuffle=True), DataLoader(ROWS[:6])
if "--evaluation-first" in sys.argv:
    loaders = [accelerator.prepare(each) for each in loaders[::-1]][::-1]
net, optimizer, training, evaluation = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), *loaders)
step = 0
if Path("out").exists():
    if "--weights-only" not in sys.argv:
        accelerator.load_state("out")
    step = 3
next(iter(training))  # As if to print an example.
skip = step * ACCUMULATION
while step < 8:
    training.set_epoch(step // 4)
    is_by_hand = "--skip-by-hand" in sys.argv
    for number, batch in enumerate(training if is_by_hand else accelerator.skip_first_batches(training, skip)):
        if is_by_hand and number < ACCUMULATION:
            continue
        trains_on(step, batch)
        with accelerator.accumulate(net):
            accelerator.backward(net(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step == 3:
            accelerator.save_state("out")
        if step == 8:
            break
    skip = 0
    assert sum(len(accelerator.gather_for_metrics(batch["labels"])) for batch in evaluation) == 6
