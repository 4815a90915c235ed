import copy
import json
import random
import shutil
from itertools import islice

import datasets
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from samestep import Loader, Pack, StateError, mix
from samestep.state.envelope import parse, seal, unseal
from samestep.state.loader import LoaderState
from tests.state import test_golden as golden
from tests.support.data import Files, Job, document, open_parquet, parquet_stream, samples_of


def saved(data, batches=3, **options):
    return Job(1, 4).run(data, batches, **options)[1]


def assert_refused(loader, state, message):
    """The loader refuses the state, and its running iterator goes on as if nothing had happened."""
    twin, batches = copy.copy(loader), iter(loader)
    next(batches)
    before = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before
    next(batches)
    assert loader.position == twin.position + 2 * loader.total_batch_size


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"seed": 7}, "seed was 0 and is now 7"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"lanes": 2}, "lanes was 64 and is now 2"),
        ({"shuffle_buffer": 9}, "shuffle_buffer was 8192 and is now 9"),
        ({"pack": Pack(4)}, "pack was None and is now .*'seq_length': 4"),
        ({"skip": [(2, 5)]}, r"skip was \[\] and is now \[\[2, 5\]\]"),
    ],
)
def test_other_order_settings_are_refused_with_both_values(option, message):
    assert_refused(Loader(Files([20, 9]), 4, **option), saved(Files([20, 9])), message)


class Rows:
    def __init__(self, first, count=40):
        self.rows = [document(n) for n in range(first, first + count)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Trip:
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return iter(Rows(self.first).rows)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (Rows(0), Rows(0, 41), "length was 40 and is now 41"),
        (Rows(0), Rows(1), "digest of sample rows was '.{8}' and is now '.{8}'"),
        (Rows(0).rows, Rows(1).rows, "digest of sample rows"),
        (datasets.Dataset.from_list(Rows(0).rows), datasets.Dataset.from_list(Rows(0).rows).shuffle(0), "sample rows"),
        (Trip(0), Trip(1), "digest of the first rows"),
        (Files([20, 9, 5]), Files([20, 8, 5]), "changed: 'file-1'.* \"revise_at\": 12 "),
        (Files([20, 9]), Files([20, 9, 5]), "new: 'file-2'"),
        (Files([20, 9]), Rows(0), "lanes was 64 and is now None"),
    ],
)
def test_other_data_is_refused_with_both_values(before, after, message):
    assert_refused(Loader(after, 4), saved(before), message)


def test_a_transform_with_its_own_generator_does_not_stop_an_indexed_resume():
    class Augmented(Rows):
        generator = random.Random(0)

        def __getitem__(self, index):
            return {"id": index, "flipped": self.generator.random()}

    rest, _ = Job(1, 4).run(Augmented(0), 2, saved(Augmented(0)))
    assert rest == Job(1, 4).run(Rows(0), 5)[0][12:]


class Remembering(Rows):
    """Reading moves its open shard and its count of reads, and opens a handle once."""

    shard, reads, handle = -1, 0, None

    def __getitem__(self, index):
        self.shard, self.reads, self.handle = index // 10, self.reads + 1, self.handle or 3
        return self.rows[index]


class Flipping(Rows):
    def __getitem__(self, index):
        return {"id": self.rows[index]["id"], "flipped": random.SystemRandom().random()}


@pytest.mark.parametrize("kind", [Remembering, Flipping])
@pytest.mark.parametrize("batches", [1, 30])
def test_other_data_is_refused_although_reading_changes_the_data_set_or_some_fields(kind, batches):
    state = saved(kind(0), batches, repeat=True)
    assert_refused(Loader(kind(500), 4), state, "digest of sample rows")
    Loader(kind(0), 4).load_state_dict(state)


def test_rows_that_changed_in_a_file_of_the_same_size_name_the_file():
    state, changed = saved(Files([20, 9])), Files([20, 9])
    changed.content[1][4]["input_ids"][0] += 1
    loader = Loader(changed, 4)
    loader.load_state_dict(state)
    with pytest.raises(StateError, match="rows of file-1 are not those"):
        next(iter(loader))
    assert loader.state_dict() == state


def test_a_state_survives_moving_the_files(tmp_path):
    data = parquet_stream(tmp_path / "here", [30, 11])
    expected, state = Job(1, 4).run(data, 8)[0], saved(data)
    shutil.move(tmp_path / "here", tmp_path / "there")
    loader = Loader(open_parquet(tmp_path / "there"), 4)
    loader.load_state_dict(state)
    assert Job(2, 2).run(open_parquet(tmp_path / "there"), 5, loader.state_dict())[0] == expected[12:]


def test_torch_s_distributed_checkpoints_carry_a_state_into_a_new_loader(tmp_path):
    def through_checkpoint(loader, new):
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / str(loader.position), no_dist=True)
        dcp.load({"loader": new}, checkpoint_id=tmp_path / str(loader.position), no_dist=True)
        return new

    first = Loader(Files([20, 9]), 1)
    trained = list(islice(first, 5))
    second = through_checkpoint(first, Loader(Files([20, 9, 7]), 1, revise_at=5))
    trained += islice(second, 5)
    trained += through_checkpoint(second, Loader(Files([20, 9, 7]), 1))
    assert sorted(int(batch["id"]) for batch in trained) == list(range(36))


def test_a_format_1_state_in_a_distributed_checkpoint_opens_as_the_changelog_says(tmp_path):
    record, loader = golden.recorded(golden.FORMAT_1)["parquet"], Loader(golden.parquet(), 60, **golden.SMALL)
    dcp.save({"loader": record["state"]}, checkpoint_id=tmp_path, no_dist=True)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    loader.load_state_dict(torch.load(tmp_path / "whole.pt")["loader"])
    assert " ".join(map(str, samples_of(next(iter(loader))))) == record["after"]


def test_a_state_stays_under_64_kib_through_many_batch_size_changes():
    loader = Loader(Files([40] * 100), 1, shuffle_buffer=256, lanes=4)
    batches = iter(loader)
    for step in range(1500):
        loader.configure(grad_accum_steps=1 + step % 2)
        list(islice(batches, 1 + step % 2))
    assert loader.step == 1500
    assert len(json.dumps(loader.state_dict())) < 64 * 1024


def test_a_state_grows_by_at_most_24_bytes_for_a_file():
    few, many = (len(json.dumps(saved(Files([1] * count), shuffle_buffer=64))) for count in (1000, 21_000))
    assert many - few <= 24 * 20_000


def test_skip_ranges_ahead_may_change_and_those_behind_hold():
    data, options = Rows(0), {"shuffle": False}
    state = saved(data, 2, skip=[(1, 3), (10, 20)], **options)
    assert Job(2, 2).run(data, 1, state, skip=[(1, 3), (11, 30)], **options)[0] == [10, 30, 31, 32]
    assert_refused(Loader(data, 4, **options), state, r"skip was \[\[1, 3\]\] and is now \[\]")


def test_a_newer_format_is_refused_with_both_numbers():
    assert_refused(Loader(Rows(0), 4), saved(Rows(0)) | {"format": 3}, "format 3, and this release reads 1 to 2")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"format": 1, "x": "x" * (65 << 20)}, "limit of 64 MiB"),
        (lambda: {"format": 1, "x": [[0] * 1000] * 10**6}, "limit of 64 MiB"),
        (lambda: {"format": 1, "x": json.loads("[" * 40 + "]" * 40)}, "limit of 32 levels"),
        (dict, "no format number"),
        (lambda: None, "no format number"),
    ],
)
def test_what_is_no_state_or_past_a_limit_is_refused(make, message):
    assert_refused(Loader(Rows(0), 4), make(), message)


@pytest.mark.parametrize("text", ["", '{"format": 1', "[" * 100_000, b"\xff"], ids=len)
def test_damaged_text_is_refused(text):
    with pytest.raises(StateError, match="damaged"):
        parse(text)


def mixed_loader():
    data = mix({"a": (Files([20, 9]), 1), "b": (Rows(0).rows, 2)})
    return Loader(data, 4, repeat=True, pack=Pack(5), shuffle_buffer=12, skip=[(2, 4)])


def test_a_state_that_contradicts_itself_is_refused_despite_its_checksum():
    loader = mixed_loader()
    samples_of(next(iter(loader)))
    content = unseal(loader.state_dict(), "Loader", LoaderState)
    for change in ({"position": 99}, {"position": 8, "step_start": 8}):
        assert_refused(mixed_loader(), seal("Loader", content.model_copy(update=change)), "damaged")
