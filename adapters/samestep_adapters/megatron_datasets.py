"""Megatron's data sets for `Loader`. `GPTDataset` and blends of it are read a whole batch at a time."""

from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from samestep.hooks.gpt_batches import Array, BatchForm
from samestep.order.arrays import Ints
from samestep.sources import DataAdapter, Indexed

_PACKAGE = "megatron.core.datasets"
_BLEND = f"{_PACKAGE}.blended_dataset.BlendedDataset"


class MegatronSamples(Indexed):
    """Any Megatron data set, through its own `__getitem__` and torch's collation, as Megatron's loader reads it."""

    read_in_sequence = False
    """Set by a caller that does not shuffle. A blend may then grow with the run, since it begins as it did."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def identity(self) -> dict[str, Any]:
        config, parts = self.dataset.config, _parts(self.dataset)
        return {
            "class": type(parts[0]).__name__,
            "length": len(self),
            "seed": config.random_seed,
            "sequence_length": config.sequence_length,
            "documents": sum(len(part.indices) for part in parts),
            "shuffle": _digest([_shuffle_start(part) for part in parts]),
            "weights": _digest([round(float(weight), 9) for weight in getattr(self.dataset, "weights", ())]),
        }

    def matches(self, identity: dict[str, Any]) -> bool:
        return self.read_in_sequence and identity | {"length": len(self)} == self.identity()

    def continues(self, identity: dict[str, Any]) -> bool:
        """Another seed, sequence length, weight or file puts other tokens at each index, whatever the length."""
        length = identity.get("length")
        return isinstance(length, int) and length <= len(self) and identity | {"length": len(self)} == self.identity()

    def fetch(self, indices: Ints) -> list[Any]:
        return [self.dataset[index] for index in indices.tolist()]

    def batch(self, indices: Ints) -> Any:
        return default_collate(self.fetch(indices))


class GPTSamples(MegatronSamples):
    """`GPTDataset` over memory-mapped files, or a blend of such."""

    pure = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._readers = [_TokenReader(part) for part in _parts(dataset)]
        self._is_blend = _is(dataset, _BLEND)
        self._agrees: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dataset,)  # The readers' views would be pickled as copies of whole files.

    def batch(self, indices: Ints) -> Any:
        if self._agrees is None:
            # A later release of Megatron may shape samples in a way that is not known here.
            own = super().batch(indices[:1])
            fast = self._fast_batch(indices[:1])
            self._agrees = own.keys() == fast.keys() and all(torch.equal(own[name], fast[name]) for name in own)
        return self._fast_batch(indices) if self._agrees else super().batch(indices)

    def _fast_batch(self, indices: Ints) -> dict[str, torch.Tensor]:
        if not self._is_blend:
            return self._form.batch(self._readers[0].read(indices.tolist()))
        part_ids, samples = (array[indices] for array in self._blend_index)
        places = zip(part_ids.tolist(), samples.tolist(), strict=True)
        text = np.concatenate([self._readers[part].read([index]) for part, index in places])
        return {"dataset_id": torch.from_numpy(part_ids), **self._form.batch(text)}

    @cached_property
    def _blend_index(self) -> tuple[Array, Array]:
        return np.asarray(self.dataset.dataset_index), np.asarray(self.dataset.dataset_sample_index)

    @cached_property
    def _form(self) -> BatchForm:
        part = self._readers[0].dataset
        shared = {field.name: getattr(part.config, field.name, False) for field in fields(BatchForm)}
        return BatchForm(**shared | {"eod": part.config.tokenizer.eod, "pad": part._pad_token_id})


class _TokenReader:
    """Finds the tokens of one `GPTDataset`'s samples in its .bin file."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._dtype = np.dtype(dataset.dataset.index.dtype)
        self._extra = int(dataset.config.add_extra_token_to_sequence)
        self._width = dataset.config.sequence_length + self._extra

    def read(self, indices: list[int]) -> Array:
        """One row of tokens for each sample."""
        shuffle, samples, documents, pointers, lengths, content = self._views
        size, pieces = self._dtype.itemsize, []
        for index in indices:
            at = 2 * shuffle[index]
            first, skipped, last, end = samples[at : at + 4]
            for document in documents[first:last]:
                start = pointers[document]
                pieces.append(content[start + skipped * size : start + lengths[document] * size])
                skipped = 0
            start = pointers[documents[last]]
            pieces.append(content[start + skipped * size : start + (end + self._extra) * size])
        text = np.frombuffer(b"".join(pieces), self._dtype)
        if len(text) == len(indices) * self._width:
            return text.reshape(-1, self._width)
        if len(indices) > 1:  # One of them is the short sample at the end of the data.
            return np.concatenate([self.read([index]) for index in indices])
        return np.append(text, np.full(self._width - len(text), self.dataset._pad_token_id))[None]

    @cached_property
    def _views(self) -> list[memoryview]:
        """Flat memoryviews, from which single numbers come several times faster than from arrays."""
        data, files = self.dataset, self.dataset.dataset
        if data.shuffle_index is None:
            data[0]  # Maps the indices, where Megatron has put that off.
        arrays = [data.shuffle_index, data.sample_index, data.document_index]
        arrays += [files.index.sequence_pointers, files.index.sequence_lengths, files.bin_reader.read(np.uint8, -1, 0)]
        return [array.reshape(-1).view(np.uint8).data.cast(array.dtype.char) for array in arrays]


class MegatronDatasets(DataAdapter):
    """Claims every data set that Megatron's builder makes."""

    classes = (f"{_PACKAGE}.megatron_dataset.MegatronDataset", _BLEND)

    def open(self, data: Any) -> Indexed:
        plain = all(_is_plain_gpt(part) and part.config is data.config for part in _parts(data))
        return GPTSamples(data) if plain else MegatronSamples(data)


def _is_plain_gpt(dataset: Any) -> bool:
    return (
        _is(dataset, f"{_PACKAGE}.gpt_dataset.GPTDataset")
        and _is(dataset.dataset, f"{_PACKAGE}.indexed_dataset.IndexedDataset")
        and dataset.dataset.mmap
        and not dataset.dataset.multimodal
        and not getattr(dataset.config, "inter_document_masking", False)
    )


def _is(value: Any, name: str) -> bool:
    """Whether `value` is of exactly this class. A subclass may read its samples in another way."""
    return f"{type(value).__module__}.{type(value).__qualname__}" == name


def _parts(dataset: Any) -> list[Any]:
    return list(dataset.datasets) if _is(dataset, _BLEND) else [dataset]


def _shuffle_start(dataset: Any) -> list[int]:
    """The start of Megatron's own shuffle, which changes with the seed, the files and the number of epochs."""
    if not hasattr(dataset, "shuffle_index"):
        return []
    shuffle = dataset.shuffle_index
    if shuffle is None:
        shuffle = np.load(dataset.path_to_shuffle_index, mmap_mode="r")
    return [len(shuffle), *shuffle[:8].tolist()]


def _digest(numbers: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(str(numbers).encode())


ADAPTERS = (MegatronDatasets(),)
