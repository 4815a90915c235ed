"""Checks that need megatron.core, and so run where the shim is. `GPTDataset` is their oracle."""

import copy
import pickle
import types

import numpy as np
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from torch.utils.data import default_collate

import samestep
from samestep.hooks.gpt_batches import BatchForm
from samestep.megatron.batches import TokenRows
from samestep.sources.opening import open_data
from samestep_adapters.megatron_datasets import GPTSamples
from tests.megatron.data import EOD, parquet_stream
from tests.megatron.launch import RELEASE, VOCABULARY

FLAGS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_attention_mask")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
flags = st.fixed_dictionaries({name: st.booleans() for name in FLAGS})


def build(files=("web",), weights=None, *, cls=GPTDataset, pad=-1, counts=(60, 20, 20), **options):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    tokenizer = types.SimpleNamespace(eod=EOD, pad=pad, vocab_size=VOCABULARY, unique_identifiers={})
    options = {"random_seed": 1, "sequence_length": 16, "split": "8,1,1", **dict.fromkeys(FLAGS, False), **options}
    config = GPTDatasetConfig(blend=(list(files), weights), path_to_cache="checks", tokenizer=tokenizer, **options)
    return BlendedMegatronDatasetBuilder(cls, list(counts), lambda: True, config).build()


def oracle(dataset, indices):
    for part in getattr(dataset, "datasets", [dataset]):
        # Before 0.21, the cache keeps the first sample's padding in the loss mask of all later ones.
        part.masks_and_position_ids_are_cacheable = False
    return default_collate([dataset[index] for index in indices])


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for name, tensor in expected.items():
        assert batch[name].dtype == tensor.dtype and torch.equal(batch[name], tensor), name
        assert batch[name].is_contiguous()


def fast_batches_equal_megatrons(events):
    @seeded
    @given(flags, st.booleans(), st.booleans(), st.sampled_from([-1, 7]), st.sampled_from([3, 16, 90]), st.data())
    def check(flags, blend, extra, pad, length, data):
        shape = {"sequence_length": length, "add_extra_token_to_sequence": extra, "pad": pad, **flags}
        files = (("web", "code"), [0.7, 0.3]) if blend else (("web",), None)
        for dataset in build(*files, drop_last_partial_validation_sequence=False, **shape)[:2]:
            source = open_data(dataset)
            indices = data.draw(st.lists(st.integers(0, len(dataset) - 1), min_size=1, max_size=9))
            if not blend:
                indices.append(int(np.argmax(dataset.shuffle_index)))  # In validation data, this sample is padded.
            assert_same(source._fast_batch(np.array(indices)), oracle(dataset, indices))
            assert_same(source.batch(np.array(indices)), oracle(dataset, indices))
            assert source.pure and source._agrees

    check()


def token_rows_equal_megatrons_samples(events):
    @seeded
    @given(flags, st.booleans(), st.sampled_from([-1, 7]), st.booleans(), st.lists(st.integers(0, 59), min_size=1))
    def check(flags, extra, pad, by_document, indices):
        masking = {"inter_document_masking": True} if by_document and RELEASE >= (0, 19) else {}
        dataset = build(add_extra_token_to_sequence=extra, pad=pad, **flags, **masking)[0]
        rows = np.stack([dataset._query_document_sample_shuffle_indices(index)[0] for index in indices])
        convert = TokenRows(BatchForm(16, EOD, pad, **flags, **masking), VOCABULARY, None)
        assert_same(convert({"input_ids": torch.from_numpy(rows)}), oracle(dataset, indices))

    check()


class Reversed(GPTDataset):
    def __getitem__(self, index):
        return {name: tensor.flip(-1) for name, tensor in super().__getitem__(index).items()}


def other_settings_take_the_data_sets_own_samples(events):
    cases = [build(cls=Reversed), build(("web", "code"), [1.0, 1.0], cls=Reversed), build(mmap_bin_files=False)]
    if RELEASE >= (0, 19):
        cases.append(build(inter_document_masking=True))
    for dataset, _, _ in cases:
        assert not isinstance(open_data(dataset), GPTSamples)
        assert_same(next(iter(samestep.Loader(dataset, 4, shuffle=False))), oracle(dataset, range(4)))

    real = GPTDataset.__getitem__
    GPTDataset.__getitem__ = lambda self, index: {**real(self, index), "of_a_later_release": torch.tensor(index)}
    assert open_data(build()[0]).batch(np.array([5, 3]))["of_a_later_release"].tolist() == [5, 3]


def deferred_indices_give_the_same_data(events):
    files = (("web", "code"), [0.5, 0.5])
    eager, deferred = build(*files)[0], build(*files, defer_npy_index_mmap=True)[0]
    source = open_data(deferred)
    assert source.identity() == open_data(eager).identity()
    assert_same(source.batch(np.arange(9)), oracle(eager, range(9)))
    assert source._agrees


def a_used_source_pickles_without_its_files(events):
    dataset = build()[0]
    source = open_data(dataset)
    source.batch(np.arange(2))
    assert len(pickle.dumps(source)) < len(pickle.dumps(dataset)) + 200
    assert_same(copy.deepcopy(source).batch(np.arange(2)), oracle(dataset, range(2)))


def tensors_come_from_workers(_):
    rows = [{"x": torch.full((3,), number, dtype=torch.bfloat16), "n": torch.tensor(number)} for number in range(4)]
    with samestep.Loader(rows, 4, shuffle=False, num_workers=1) as loader:
        torch.testing.assert_close(list(loader), [default_collate(rows)])


def core_loop(events, layout):
    """A hand-written loop's batches on this rank."""
    dist.init_process_group("gloo")
    try:
        samestep.megatron.topology()
    except samestep.TopologyError as error:
        too_early = str(error)
    parallel_state.initialize_model_parallel(**layout)
    topology = samestep.megatron.topology()
    with samestep.Loader(parquet_stream("train-*.parquet"), 1, topology=topology) as loader:
        rows = [batch["input_ids"][0].tolist() for batch in loader]
    events.write_bytes(pickle.dumps((too_early, parallel_state.get_data_parallel_rank(), topology.size, rows)))
    dist.barrier()
