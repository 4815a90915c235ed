"""The rule for each kind of revision. test_revision_chains.py checks them together."""

import json
import random
from collections import Counter
from itertools import chain, islice, product

import pytest
import torch
from datasets import IterableDataset, load_dataset

from samestep import ConfigError, Damaged, Loader, Pack, StateError, mix
from samestep.config.source import SourceConfig
from tests.state import test_golden as golden
from tests.support.corpora import Corpus, NamedFiles
from tests.support.data import Files, Job, document, samples_of, through_json

SMALL = {"lanes": 4, "shuffle_buffer": 32}


def train(data, count, state=None, *, revise=False, **options):
    """So many samples, or without a count the rest of the epoch. Also the loader."""
    options = SMALL | options | ({"revise_at": state["position"]} if revise else {})
    with Loader(data, 1, **options) as loader:
        if state:
            loader.load_state_dict(through_json(state))
        return [sample for batch in islice(loader, count) for sample in samples_of(batch)], loader


def corpus_of(folder, kind, files=6, rows=100):
    corpus = Corpus(folder, kind)
    for number in range(files):
        corpus.write(f"part-{number}", range(number * 1000, number * 1000 + rows))
    return corpus


def tokens_of(ids):
    return [token for number in ids for token in document(number)["input_ids"]]


def test_changed_files_are_refused_by_name_with_the_line_that_accepts_them(tmp_path):
    corpus = corpus_of(tmp_path, "jsonl")
    state = train(corpus.open(), 50)[1].state_dict()
    corpus.remove("part-1")
    corpus.write("part-3", range(3000, 3101))
    corpus.write("part-9", range(9000, 9010))
    findings = "new: 'part-9.jsonl'; gone: 'part-1.jsonl'; changed: 'part-3.jsonl'"
    with pytest.raises(StateError, match=f'{findings}.*"revise_at": 50 '):
        train(corpus.open(), 1, state)
    with pytest.raises(StateError, match="revise_at, 49, is for a state at that position only"):
        train(corpus.open(), 1, state, revise_at=49)
    assert train(corpus.open(), 1, state, revise_at=50)[1].position == 51


def test_a_key_left_in_the_config_accepts_no_later_change(tmp_path):
    corpus = corpus_of(tmp_path, "memory")
    state = train(corpus.open(), 50)[1].state_dict()
    corpus.remove("part-1")
    unbroken = train(corpus.open(), 20, state, revise_at=50)[0]
    for count in (0, 10):
        first, loader = train(corpus.open(), count, state, revise_at=50)
        assert first + train(corpus.open(), 20 - count, loader.state_dict(), revise_at=50)[0] == unbroken
    corpus.remove("part-2")
    with pytest.raises(StateError, match="gone: 'part-2'"):
        train(corpus.open(), 1, loader.state_dict(), revise_at=50)


def test_a_revision_needs_a_state_from_between_two_steps():
    state = train(Files([20, 9]), 3, grad_accum_steps=2)[1].state_dict()
    with pytest.raises(StateError, match="saved between two steps"):
        train(Files([20, 9, 5]), 1, state, revise=True, grad_accum_steps=2)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_new_files_are_spread_over_the_rest_of_the_pass(tmp_path, kind):
    corpus = corpus_of(tmp_path, kind)
    first, loader = train(corpus.open(), 300, lanes=16)
    corpus.write("part-9", range(9000, 9100))
    rest = train(corpus.open(), None, loader.state_dict(), revise=True, lanes=16)[0]
    assert sorted(first + rest) == corpus.ids()
    assert all(10 <= sum(n >= 9000 for n in rest[start : start + 100]) <= 40 for start in range(0, 400, 100))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_repaired_file_that_was_open_comes_again_whole_and_that_is_reported(tmp_path, kind):
    corpus = corpus_of(tmp_path, kind, files=2)
    first, loader = train(corpus.open(), 60)
    corpus.write("part-1", range(1000, 1101))
    rest, loader = train(corpus.open(), None, loader.state_dict(), revise=True)
    assert sorted([n for n in first if n < 1000] + rest) == corpus.ids()
    assert f"come again whole, and rows of them repeat: 'part-1.{kind}'" in loader.revisions[0][1][1]


def test_a_revision_reads_no_row_that_a_resume_would_not():
    def rows_read(files, **options):
        train(data := NamedFiles(files), None, state, **options)
        return len(data.read_ids)

    files = {f"part-{number}": range(number * 1000, number * 1000 + 300) for number in range(6)}
    state = train(NamedFiles(files), 900)[1].state_dict()
    assert rows_read(files, revise=True, seed=1, lanes=3) <= rows_read(files)


def test_a_removed_source_needs_no_files_and_returns_at_its_place(tmp_path):
    corpus, other, options = (
        corpus_of(tmp_path, "jsonl", files=2),
        NamedFiles({"x": range(5000, 5500)}),
        {"repeat": True},
    )
    first, loader = train(corpus.open(), 30, **options)
    second, loader = train(
        mix({"web": (corpus.open(), 1), "x": (other, 1)}), 40, loader.state_dict(), revise=True, **options
    )
    tmp_path.rename(away := tmp_path.with_name(f"{tmp_path.name}-away"))
    third, loader = train(mix({"x": (other, 1)}), 60, loader.state_dict(), revise=True, **options)
    away.rename(tmp_path)
    last, loader = train(
        mix({"web": (corpus.open(), 3), "x": (other, 1)}), 200, loader.state_dict(), revise=True, **options
    )
    trained = Counter(chain(first, second, third, last))
    assert sorted(n for n in trained if n < 5000) == corpus.ids()
    assert (set(trained.values()), [position for position, _ in loader.revisions]) == ({1}, [30, 70, 130])


def test_a_lone_source_keeps_its_place_while_it_rests_or_another_is_alone(tmp_path):
    web, code = corpus_of(tmp_path / "web", "jsonl"), Corpus(tmp_path / "code", "jsonl")
    code.write("main", range(50_000, 50_400))
    first, loader = train(web.open(), 100, repeat=True)
    trained = [*first]
    for data in (
        mix({"a": (web.open(), {0: 0, 150: 1}), "b": (code.open(), {0: 1, 150: 0})}),
        code.open(),
        mix({"c": (NamedFiles({"c": range(90_000, 90_200)}), 1)}),
        web.open(),
        code.open(),
        web.open(),
    ):
        more, loader = train(data, 100, loader.state_dict(), revise=True, repeat=True)
        trained += more
    assert len(set(trained)) == len(trained) == 700


def test_a_lone_source_that_might_be_either_of_two_must_be_named():
    def numbers(start):
        yield from ({"id": n} for n in range(start, start + 200))

    old, new = (IterableDataset.from_generator(numbers, gen_kwargs={"start": start}) for start in (0, 1000))
    first, loader = train(old, 100, repeat=True)
    with pytest.raises(StateError, match="name it 'data'"):
        train(mix({"a": (old, 1), "b": (new, 1)}), 1, loader.state_dict(), revise=True, repeat=True)
    rest = train(mix({"data": (old, 1), "b": (new, 1)}), 200, loader.state_dict(), revise=True, repeat=True)[0]
    assert sorted(n for n in first + rest if n < 1000) == list(range(200))


def test_an_iterable_that_shuffles_itself_keeps_its_draws_through_another_seed_and_name():
    class Shuffling:
        def __iter__(self):
            return ({"id": n} for n in random.sample(range(200), 200))

    first, loader = train(Shuffling(), 70, repeat=True)
    data, options = mix({"a": (Shuffling(), 1), "b": ([{"id": -1}], 1)}), {"repeat": True, "seed": 1}
    second, loader = train(data, 100, loader.state_dict(), revise=True, **options)
    third = train(data, 160, loader.state_dict(), **options)[0]
    assert sorted(n for n in first + second + third if n >= 0) == list(range(200))


def test_a_source_that_waits_for_its_weight_is_checked_at_the_resume(tmp_path):
    def data():
        return mix({"a": (corpus.open(), {0: 1, 20: 0, 900: 1}), "b": (NamedFiles({"b": range(9000, 9900)}), 1)})

    corpus = corpus_of(tmp_path, "jsonl")
    state = train(data(), 50, repeat=True)[1].state_dict()
    corpus.remove("part-1")
    with pytest.raises(StateError, match="gone: 'part-1"):
        train(data(), 0, state, repeat=True)
    assert "gone: 'part-1" in train(data(), 0, state, revise=True, repeat=True)[1].revisions[0][1][0]


def test_a_folder_may_move_but_another_corpus_of_the_same_names_is_new(tmp_path):
    def load(*folders):
        files = [f"{tmp_path}/{folder}/*" for folder in folders]
        return load_dataset("json", data_files=files, split="train", streaming=True).select_columns("id")

    one, two, three = (Corpus(tmp_path / name, "jsonl") for name in ("one", "two", "three"))
    for number, (corpus, part) in enumerate(product((one, two, three), range(5))):
        corpus.write(f"part-{part}", range(10_000 + 100 * number, 10_050 + 100 * number + (number > 10) * 9))
    options = {"lanes": 2, "shuffle_buffer": 8}
    first, loader = train(load("one", "two"), 200, **options)
    (tmp_path / "disk").mkdir()
    two.folder.rename(tmp_path / "disk/two")
    rest = train(load("one", "disk/two"), None, loader.state_dict(), revise=True, **options)[0]
    assert sorted(first + rest) == one.ids() + two.ids()
    assert sorted(train(load("three"), None, loader.state_dict(), revise=True, **options)[0]) == three.ids()


BATCHED = {
    "sorts": lambda batch: {"id": sorted(batch["id"], key=lambda n: n * 7919 % 1009)},
    "shuffles": lambda batch: {"id": random.sample(batch["id"], len(batch["id"]))},
    "drops a few": lambda batch: {"id": [n for n in batch["id"] if n % 170]},
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batched_map_gets_the_same_batches_after_a_revision(tmp_path, name):
    for part in range(2):
        rows = ({"id": n, "text": "x" * 9000} for n in range(500 * part, 500 * part + 500))
        (tmp_path / f"{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = load_dataset("json", data_files=f"{tmp_path}/*", split="train", streaming=True)
    data, options = (
        data.map(BATCHED[name], batched=True, batch_size=100, remove_columns="text"),
        {"shuffle_buffer": 256},
    )
    everything = sorted(train(data, None, **options)[0])
    for stop in (300, 600):
        first, loader = train(data, stop, **options)
        assert sorted(first + train(data, None, loader.state_dict(), revise=True, seed=1, **options)[0]) == everything


def test_the_rows_before_a_damaged_line_do_not_come_again(tmp_path):
    corpus, options = corpus_of(tmp_path, "jsonl", files=3), {"skip_bad_units": True, "lanes": 3}
    with (tmp_path / "part-1.jsonl").open("a") as file:
        file.write('{"id": 9, "te')
    first, loader = train(corpus.open(), 100, **options)
    assert sorted(first + train(corpus.open(), None, loader.state_dict(), revise=True, **options)[0]) == corpus.ids()


@pytest.mark.parametrize("remedy", [{"encoding_errors": "replace"}, {"encoding": "latin-1"}])
def test_the_remedies_for_a_bad_byte_go_on_at_the_same_rows(tmp_path, remedy):
    def data(**options):
        return SourceConfig(path="text", data_files=f"{tmp_path}/a.txt", **options)

    lines = [f"{n:040} caf{'é' if n % 500 == 499 else 'e'}" for n in range(2000)]
    (tmp_path / "a.txt").write_text("\n".join(lines), "latin-1")
    options = {"collate_fn": lambda rows: {"id": torch.tensor([int(rows[0]["text"][:40])])}}
    first, loader = train(data(), 40, **options)
    assert sorted(first + train(data(**remedy), None, loader.state_dict(), revise=True, **options)[0]) == [*range(2000)]
    notes = train(data(keep_linebreaks=True, **remedy), 0, loader.state_dict(), revise=True, **options)[1].revisions
    assert "come again whole" in notes[0][1][-1]


@pytest.mark.parametrize("step", ["map", "filter"])
def test_a_row_that_a_step_finds_damaged_is_skipped_after_a_revision_too(tmp_path, step):
    def check(row):
        if row["id"] == 1090:
            raise Damaged("no")
        return {} if step == "map" else row["id"] % 3

    data, options = getattr(corpus_of(tmp_path, "jsonl.gz", files=2).open(), step)(check), {"skip_bad_units": True}
    everything = sorted(train(data, None, **options)[0])
    for stop in (20, len(everything) - 20):
        first, loader = train(data, stop, **options)
        assert sorted(first + train(data, None, loader.state_dict(), revise=True, seed=1, **options)[0]) == everything


def test_an_example_that_was_cut_goes_on_although_it_is_now_truncated_elsewhere():
    rows = [{"input_ids": [100 * n + i + 1 for i in range(30)], "loss_mask": [0, 0, *[1] * 28]} for n in range(20)]
    rows[0] = {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 1, 1]}
    first, loader = train(rows, 7, pack=Pack(8, overflow="truncate"), shuffle=False)
    options = {"pack": Pack(16, overflow="truncate"), "shuffle": False, "drop_last": False}
    tokens = list(filter(None, chain(*first, *train(rows, None, loader.state_dict(), revise=True, **options)[0])))
    assert len(set(tokens)) == len(tokens) == 5 + 7 * 8 + 12 * 16


@pytest.mark.parametrize("kind", ["memory", "list"])
def test_rows_that_are_added_after_an_epoch_come_once_in_the_next(tmp_path, kind):
    corpus = corpus_of(tmp_path, kind, files=2, rows=52)
    first, loader = train(corpus.open(), None, grad_accum_steps=10)
    left_over = sorted(set(corpus.ids()) - set(first))
    corpus.write("part-9", range(9000, 9052))
    second, loader = train(corpus.open(), None, loader.state_dict(), revise=True, grad_accum_steps=10)
    assert (sorted(second[:4]), sorted(second[4:]), loader.epoch) == (left_over, corpus.ids(), 2)


def test_new_weights_hold_from_the_revision_on_and_make_up_for_nothing():
    def data(weight):
        return mix({"a": (NamedFiles({"a": range(900)}), weight), "b": (NamedFiles({"b": range(1000, 1900)}), 1)})

    state = train(data(1), 200, repeat=True)[1].state_dict()
    with pytest.raises(StateError, match="'a' had 50% and now has 90%"):
        train(data(9), 1, state, repeat=True)
    rest = train(data({0: 9, 250: 0.25}), 100, state, revise=True, repeat=True)[0]
    assert [sum(n < 1000 for n in half) for half in (rest[:50], rest[50:])] == [45, 10]


def test_a_longer_sequence_gets_the_rest_of_the_documents_that_were_cut(tmp_path):
    corpus = corpus_of(tmp_path, "jsonl", files=2)
    first, loader = train(corpus.open(), 100, pack=Pack(3))
    rest = train(corpus.open(), None, loader.state_dict(), revise=True, pack=Pack(12), drop_last=False)[0]
    assert sorted(filter(None, chain(*first, *rest))) == tokens_of(corpus.ids())


def test_without_packing_a_cut_document_comes_whole_and_that_is_reported(tmp_path):
    corpus = corpus_of(tmp_path, "jsonl", files=2)
    first, loader = train(corpus.open(), 100, pack=Pack(3))
    rest, loader = train(corpus.open(), None, loader.state_dict(), revise=True)
    again = set(tokens_of(rest)) & set(chain(*first))
    assert set(chain(*first, tokens_of(rest))) == set(tokens_of(corpus.ids()))
    assert f"{len({token // 100 for token in again})} documents were trained on in part" in loader.revisions[0][1][-1]


@pytest.mark.parametrize("shuffle", [True, False])
def test_rows_at_the_end_of_indexed_data_join_the_pass_and_no_others_may_move(shuffle):
    rows = [document(n) for n in range(300)]
    first, loader = train(rows[:200], 120, shuffle=shuffle)
    rest, revised = train(rows, None, loader.state_dict(), revise=True, shuffle=shuffle)
    assert sorted(first + rest) == sorted(samples_of(batch)[0] for batch in revised) == list(range(300))
    for other in (rows[::-1], rows[:199]):
        with pytest.raises(StateError, match="can only grow at its end"):
            train(other, 1, loader.state_dict(), revise=True, shuffle=shuffle)


def test_files_cannot_change_under_a_step_that_needs_their_order(tmp_path):
    corpus = corpus_of(tmp_path, "jsonl")
    state = train(corpus.open().skip(5), 50)[1].state_dict()
    corpus.remove("part-0")
    with pytest.raises(StateError, match=r"without take\(\), skip\(\)"):
        train(corpus.open().skip(5), 1, state, revise=True)


def test_samples_and_skips_are_right_after_a_revision_and_say_what_they_need_before_it(tmp_path):
    corpus = corpus_of(tmp_path, "jsonl")
    state = train(corpus.open(), 50)[1].state_dict()
    corpus.remove("part-1")
    expected, loader = train(corpus.open(), 30, state, revise=True)[0], train(corpus.open(), 0, state, revise=True)[1]
    assert [sample.row["id"] for sample in loader.samples(55, 70)] == expected[5:20]
    assert train(corpus.open(), 20, state, revise=True, skip=[(55, 65)])[0] == expected[:5] + expected[15:]
    with pytest.raises(ConfigError, match="Use a checkpoint from before that sample"):
        loader.samples(40, 45)


@pytest.mark.parametrize("name", ["parquet", "json", "csv", "webdataset", "list", "generator"])
def test_a_run_leaves_the_order_of_format_1_in_the_middle_of_a_pass(name):
    record, (data, options) = golden.recorded(golden.FORMAT_1)[name], golden.CASES[name]()
    everything = sorted(train(data, None, **options)[0])
    done = json.loads(f"[{record['before'].replace(' ', ',')}]")
    rest, loader = train(data, 2 * len(everything) - 21, record["state"], revise=True, repeat=True, **options)
    assert sorted((done + rest)[: len(everything)]) == sorted((done + rest)[len(everything) :]) == everything
    assert name == "list" or loader.state_dict()["sources"][0]["round"]["order"] == 2
    assert Job(2).run(data, 3, loader.state_dict(), repeat=True, revise_at=21, **SMALL | options)
