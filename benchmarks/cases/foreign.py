"""A DataLoader with a sampler of its own, bare and behind `prepare`. Rows cost almost nothing, the worst case."""

import torch
from torch.utils.data import DataLoader

import samestep
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH, SHRINK, VOCABULARY
from benchmarks.timing import passing


class Rows(torch.utils.data.Dataset):
    tokens = torch.randint(VOCABULARY, (256, SEQ_LENGTH))

    def __len__(self):
        return 65536 // SHRINK

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index % 256]}


def _dataloader():
    return DataLoader(Rows(), MICRO_BATCH, shuffle=True)


CASES = {
    "prepare": passing(lambda: samestep.prepare(_dataloader()), runs=7),
    "dataloader": passing(_dataloader, runs=7),
}
