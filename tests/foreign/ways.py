"""Ways in which people write a stream, a data set, a sampler and a collate_fn. A row is known by its number."""

import io
import itertools
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __iter__(self):
        yield from self.rows


class Rewinding(Stream):
    def __iter__(self):
        self.place = -1
        return self

    def __next__(self):
        self.place += 1
        if self.place >= len(self.rows):
            raise StopIteration
        return self.rows[self.place]


class RewindingAtItsEnd(Stream):
    place = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.rows):
            self.place = 0
            raise StopIteration
        self.place += 1
        return self.rows[self.place - 1]


class KeepingItsIterator(Stream):
    def __iter__(self):
        self.iterator = iter(self.rows)
        return self.iterator


class Seeking(Stream):
    def __init__(self, rows):
        self.file = io.StringIO("".join(f"{row}\n" for row in rows))

    def __iter__(self):
        self.file.seek(0)
        return map(int, self.file)


class SlicingOneGenerator(Stream):
    """An endless source, cut into epochs."""

    def __init__(self, rows):
        self.count, self.source = len(rows), (row + 1000 * lap for lap in itertools.count() for row in rows)

    def __iter__(self):
        return itertools.islice(self.source, self.count)


class CountingItsEpochs(Stream):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(random.Random(self.epochs).sample(self.rows, len(self.rows)))


class CountingAtItsEnd(Stream):
    epochs = 0

    def __iter__(self):
        yield from random.Random(self.epochs).sample(self.rows, len(self.rows))
        self.epochs += 1


class ShufflingInPlace(Stream):
    def __init__(self, rows):
        self.rows, self.generator = list(rows), np.random.default_rng(1)

    def __iter__(self):
        self.generator.shuffle(self.rows)
        return iter(self.rows)


class WithSetEpoch(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.rows, len(self.rows)))


class WithState(Stream):
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def share(self):
        return self.rows

    def __iter__(self):
        for row in self.share()[self.done :]:
            self.done += 1
            yield row
        self.done = 0


class GoingOnFromItsState(WithState):
    """Each epoch has the next rows of an endless source."""

    def __iter__(self):
        for row in self.rows[self.done % len(self.rows) :]:
            self.done += 1
            yield row + 1000 * ((self.done - 1) // len(self.rows))


class StartingAtTheLoadedState(WithState):
    start = 0

    def load_state_dict(self, state):
        self.start = self.done = state["done"]

    def __iter__(self):
        for self.done, row in enumerate(self.rows[self.start :], self.start + 1):  # noqa: B020
            yield row


class TooShort(Stream):
    def __len__(self):
        return 1


class TooLong(Stream):
    def __len__(self):
        return 10**6


def strided(rows):
    info = get_worker_info()
    return rows[info.id :: info.num_workers] if info else rows


class Strided(Stream):
    def __iter__(self):
        return iter(strided(self.rows))


class StridedWithState(WithState):
    def share(self):
        return strided(self.rows)


class StridedAfterItsOwnShuffle(CountingItsEpochs):
    def __iter__(self):
        return iter(strided(list(super().__iter__())))


class NothingForTheFirstWorker(Stream):
    def __iter__(self):
        info = get_worker_info()
        return iter(self.rows if info is None or info.id == info.num_workers - 1 else ())


class FilePerWorker(Stream):
    """It needs two workers, and its files are uneven."""

    def __iter__(self):
        return iter((self.rows[:3], self.rows[3:])[get_worker_info().id])


class FilePerWorkerOfTwo(Stream):
    def __iter__(self):
        info = get_worker_info()
        assert info.num_workers == 2
        return iter(self.rows[info.id :: 2])


def cut_by_info(_):
    get_worker_info().dataset.rows = strided(get_worker_info().dataset.rows)


def cut_by_argument(worker):
    dataset = get_worker_info().dataset
    dataset.rows = dataset.rows[worker::2]


WHOLE_STREAMS = [
    Stream,
    Rewinding,
    RewindingAtItsEnd,
    KeepingItsIterator,
    Seeking,
    SlicingOneGenerator,
    CountingItsEpochs,
    CountingAtItsEnd,
    ShufflingInPlace,
    WithSetEpoch,
    WithState,
    GoingOnFromItsState,
    StartingAtTheLoadedState,
    TooShort,
    TooLong,
]
SPLITTING_STREAMS = [Strided, StridedWithState, StridedAfterItsOwnShuffle, NothingForTheFirstWorker]
STREAMS_FOR_TWO_WORKERS = [
    (FilePerWorker, None),
    (FilePerWorkerOfTwo, None),
    (Stream, cut_by_info),
    (Rewinding, cut_by_argument),
]


class Table(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"row": int(index)}


class Batched(Table):
    def __getitems__(self, indices):
        return [{"row": int(index)} for index in indices]


class Caching(Table):
    shard = None

    def __getitem__(self, index):
        if self.shard != index // 4:
            self.shard, self.cache = index // 4, [{"row": index // 4 * 4 + place} for place in range(4)]
        return dict(self.cache[index % 4])


DATA_SETS = [Table, Batched, Caching, lambda count: torch.utils.data.Subset(Table(99), range(count))]


class Budget:
    """Batches of one to three rows."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def batches(self):
        order = iter(random.Random(self.epoch).sample(range(self.count), self.count))
        return [[first, *itertools.islice(order, first % 3)] for first in order]

    def __iter__(self):
        return iter(self.batches())


class BudgetWithSetEpoch(Budget):
    def set_epoch(self, epoch):
        self.epoch = epoch


class BudgetCountingItsEpochs(Budget):
    def __iter__(self):
        yield from self.batches()
        self.epoch += 1


class BudgetIteratingItself(Budget):
    def __iter__(self):
        self.left = self.batches()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class BudgetRefillingATensor(Budget):
    def __iter__(self):
        buffer = torch.zeros(3, dtype=torch.int64)
        for batch in self.batches():
            buffer[: len(batch)] = torch.tensor(batch)
            yield buffer[: len(batch)]


BATCH_SAMPLERS = [
    lambda count: Budget(count).batches(),
    Budget,
    BudgetWithSetEpoch,
    BudgetCountingItsEpochs,
    BudgetIteratingItself,
    BudgetRefillingATensor,
]


def reading(rows):
    return [int(row["row"]) for row in rows]


def popping(rows):
    return [int(row.pop("row")) for row in rows]


def emptying_and_rarely_drawing(rows):
    batch = [int(rows.pop(0)["row"]) for _ in range(len(rows))]
    if 5 in batch:
        random.random()
    return batch


COLLATE_FNS = [reading, popping, emptying_and_rarely_drawing]
