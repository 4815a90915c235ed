"""The scripts' model and data. They import it as a neighbour, as real scripts do."""

from typing import ClassVar

import torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, number):
        return {"number": torch.tensor(number)}


class Toy(torch.nn.Module):
    seen: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 4)

    def forward(self, number):
        self.seen.append(number.tolist())
        return {"loss": self.embed(number).square().mean()}
