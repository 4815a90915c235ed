"""A balanced step holds the samples of the plain one. The oracle is a loader without `balance`, on one rank."""

import random
from collections import Counter
from itertools import islice

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from samestep import Balance, ConfigError, DataError, Loader, Pack, StateError, Topology, TopologyError, mix
from tests.support.data import Files, Job, Rows, document, through_json
from tests.support.epochs import across_epochs
from tests.support.ranks import run_processes, run_threads


def masked(row):
    return row | {"completion_mask": [int(token % 3 > 0) for token in row["input_ids"]]}


def drawing(row):
    return row | {"input_ids": row["input_ids"] * random.randint(1, 3)}


def table(count=60):
    return Dataset.from_list([masked(document(number)) for number in range(count)])


DATA = {
    "indexed": lambda: (Rows(masked), {}),
    "drawing": lambda: (Rows(drawing), {}),
    "table": lambda: (table(), {}),
    "stream": lambda: (Files([31, 2, 40], change=masked), {}),
    "arrow": lambda: (Files([31, 2, 40], arrow=True), {}),
    "mix": lambda: (mix({"a": (Files([31, 9]), 2), "b": (Rows(), 1)}), {"repeat": True}),
    "concat": lambda: (Files([60, 70], change=masked), {"pack": Pack(12)}),
    "best_fit": lambda: (table(130), {"pack": Pack(12, method="best_fit")}),
    "schedule": lambda: (mix({"a": (Files([31, 9]), 2), "b": (Rows(), {0: 0, 29: 5})}), {"repeat": True}),
}
REVISED = {
    "table": lambda: (table(90), {}),
    "stream": lambda: (Files([31, 2, 40, 25], change=masked), {}),
    "mix": lambda: (mix({"a": (Files([31, 9]), 1), "c": (Files([50]), 3)}), {"repeat": True}),
    "concat": lambda: (Files([60, 70, 45], change=masked), {"pack": Pack(12)}),
}


def samples_of(batch):
    """Each sample's tokens and labels, whatever the layout. An empty row counts as one token without a label."""
    ids, labels = batch["input_ids"], batch.get("labels", batch["input_ids"])
    if "attention_mask" in batch:
        ids, labels = (
            [row[real == 1] for row, real in zip(each, batch["attention_mask"], strict=True)] for each in (ids, labels)
        )
    elif "id" in batch and "position_ids" in batch:
        starts = (batch["position_ids"][0] == 0).nonzero().flatten()
        assert len(ids) == 1
        assert (labels[0, starts] == -100).all()
        ids, labels = (each[0].tensor_split(starts[1:]) for each in (ids, labels))
    return [(tuple(row.tolist()) or (0,), tuple(own[1:].tolist())) for row, own in zip(ids, labels, strict=True)]


def label_count(samples):
    return sum(label != -100 for _, labels in samples for label in labels)


def train(job, kind, batches, state=None, kinds=DATA, **options):
    """For each micro-step the gathered samples; then the state. Checks each batch's `loss_weight` on the way."""

    def rank(topology):
        data, own = kinds[kind]()
        with job.loader(data, topology, shuffle_buffer=24, **own | options) as loader:
            if state:
                loader.load_state_dict(through_json(state))
            seen = []
            for batch in islice(across_epochs(loader), batches):
                samples = samples_of(batch)
                seen.append((loader.gather(samples), label_count(samples), loader.loss_weight, loader.step))
            return seen, loader.state_dict()

    per_rank, states = zip(*run_threads(job.ranks, rank), strict=True)
    assert all(each == states[0] for each in states)
    return per_rank, states[0]


def steps_of(per_rank):
    """The samples of each step, from what rank 0 has gathered."""
    steps, before = [Counter()], None
    for samples, _, _, step in per_rank[0]:
        steps[-1].update(samples)
        if step != (before or 0):
            steps.append(Counter())
        before = step
    return steps[:-1]


def random_case(seed):
    draw = random.Random(seed)
    job = Job(draw.randint(1, 3), draw.randint(1, 3), draw.randint(1, 3))
    options = {"seed": seed, "drop_last": draw.random() < 0.5, "skip": draw.choice([[], [[3, 9], [20, 21]]])}
    return draw, job, options, Balance(draw.choice(["flat", "padded"]), draw.choice([1, None]))


@pytest.mark.parametrize("kind", DATA)
def test_each_step_keeps_its_samples_and_its_weights_give_the_mean_over_its_labels(kind):
    for seed in range(6):
        _, job, options, balance = random_case(seed)
        count = 90 // job.step_size + 1
        expected = steps_of(train(Job(1, job.step_size), kind, count, **options)[0])
        # Without balance, a batch of an epoch's last step may mix samples with padding.
        for each in (balance, None) if options["drop_last"] else (balance,):
            per_rank, _ = train(job, kind, count * job.grad_accum_steps, balance=each, **options)
            assert steps_of(per_rank) == expected
            for number, step in enumerate(expected):
                part = slice(number * job.grad_accum_steps, (number + 1) * job.grad_accum_steps)
                batches = [(labels, weight) for seen in per_rank for _, labels, weight, _ in seen[part]]
                total = label_count(step.elements())
                assert sum(weight for _, weight in batches) == pytest.approx(len(batches) * bool(total))
                assert all(
                    weight in (0, pytest.approx(labels / max(total, 1) * len(batches))) for labels, weight in batches
                )


@pytest.mark.parametrize("kind", DATA)
def test_a_state_from_any_batch_resumes_with_or_without_balance_on_other_ranks(kind):
    for seed in range(10, 16):
        draw, _, options, balance = random_case(seed)
        job, total = Job(2, 2, 3), 24
        first, done = draw.choice([balance, balance, None]), draw.randrange(1, total - 3)
        whole = train(job, kind, total, balance=first, **options)[0]
        before, state = train(job, kind, done, balance=first, **options)
        assert train(job, kind, total - done, state, balance=first, **options)[0][0] == whole[0][done:]
        other = draw.choice([Job(1, 4, 3), Job(4, 1, 3), Job(2, 1, 6), job])
        batches = (total - done) * other.grad_accum_steps // 3
        after, _ = train(other, kind, batches, state, balance=None if first and seed % 2 else balance, **options)
        assert steps_of([before[0] + after[0]]) == steps_of(whole)


@pytest.mark.parametrize("kind", REVISED)
def test_steps_keep_their_samples_across_a_revision_and_a_resume_within_the_step_after_it(kind):
    def steps(job, other, balance):
        first, state = train(job, kind, 2 * job.grad_accum_steps, balance=balance)
        revised = {"kinds": REVISED, "revise_at": 24, "balance": balance}
        second, state = train(job, kind, 1, state, **revised)
        third, _ = train(other, kind, 8 * other.grad_accum_steps - 1, state, **revised)
        return steps_of([first[0] + second[0] + third[0]])[:9]

    expected = steps(Job(1, 12), Job(1, 12), None)
    assert len(expected) == 9 and expected != steps_of(train(Job(1, 12), kind, 9)[0])
    assert steps(Job(2, 2, 3), Job(4, 1, 3), Balance("flat")) == expected


def test_a_revision_within_a_regrouped_step_is_refused():
    _, state = train(Job(2, 2, 3), "stream", 1, balance=True)
    with pytest.raises(StateError, match="saved between two steps"):
        train(Job(2, 2, 3), "stream", 1, state, REVISED, balance=True, revise_at=state["position"])


@pytest.mark.parametrize("kind", ["table", "stream", "concat"])
def test_a_steps_range_shows_the_samples_that_the_balanced_step_held(kind):
    data, options = DATA[kind]()
    with Loader(data, 2, grad_accum_steps=3, balance=True, skip=[[7, 10]], **options) as loader:
        held = [ids for batch in islice(loader, 9) for ids, _ in samples_of(batch)]
        shown = [
            sample.row for step in range(3) for part in loader.step_range(step) for sample in loader.samples(*part)
        ]
    shown = [tuple(map(int, row["input_ids"])) or (0,) for row in shown]
    assert held != shown
    assert all(sorted(held[start : start + 6]) == sorted(shown[start : start + 6]) for start in (0, 6, 12))


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_regrouped_step_is_finished_before_another_batch_size_begins(kind):
    before, state = train(Job(2, 2, 3), kind, 1, balance=True)
    after, _ = train(Job(1, 5), kind, 4, state)
    order = [sample for samples, *_ in train(Job(), kind, 22)[0][0] for sample in samples]
    assert steps_of([before[0] + after[0]]) == [Counter(order[:12]), Counter(order[12:17]), Counter(order[17:])]


def test_a_state_whose_handed_out_samples_do_not_fit_is_refused():
    _, state = train(Job(2, 2, 3), "indexed", 1, balance=True)
    with pytest.raises(StateError):
        Loader(Rows(masked), 4).load_state_dict(state | {"taken": "fff"})


@pytest.mark.parametrize("data", [Rows, lambda: Files([20, 20])])
def test_the_accumulation_may_change_between_steps(data):
    loader = Loader(data(), 2, grad_accum_steps=2, balance=True, repeat=True)
    order, batches, position = [sample.row["id"] for sample in loader.samples(0, 30)], iter(loader), 0
    for micro_steps in (2, 3, 3, 1, 4):
        loader.configure(grad_accum_steps=micro_steps)
        step = torch.cat([batch["id"] for batch in islice(batches, micro_steps)]).tolist()
        assert sorted(step) == sorted(order[position : (position := position + 2 * micro_steps)])


def _evaluate():
    results = []
    for data in (table(23), Rows(), Files([23])):
        options = {"shuffle": False, "lanes": 1, "drop_last": False, "num_workers": 1}
        with Loader(data, 5, balance=True, **options) as loader:
            results.append([number for batch in loader for number in loader.gather(batch["id"]).tolist()])
    with Loader(Rows(drawing), 2, grad_accum_steps=2, num_workers=1) as loader:
        return results, [(label_count(samples_of(batch)), loader.loss_weight) for batch in islice(loader, 4)]


def test_real_ranks_with_workers_gather_every_row_once_in_order_and_agree_on_the_weights():
    (first, own), (second, other) = run_processes(2, _evaluate)
    assert first == second == [list(range(23)), list(range(40)), list(range(23))]
    for step in (own[:2] + other[:2], own[2:] + other[2:]):
        labels, weights = zip(*step, strict=True)
        assert weights == pytest.approx([4 * count / sum(labels) for count in labels])


@pytest.mark.parametrize("data", [Rows, lambda: Files([20, 20])])
def test_a_simulated_rank_gets_the_batches_of_the_real_one(data):
    def ids(topology):
        return [batch["id"].tolist() for batch in Loader(data(), 3, topology=topology, balance=True)]

    assert run_threads(2, ids) == [ids(Topology.simulated(rank, 2)) for rank in range(2)]


def pads(rows):
    """Pads on the left, and leaves each row's last token out of the labels."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = [torch.cat([each[:-1], torch.tensor([-100])]) for each in ids]
    columns = {"input_ids": (ids, 0), "labels": (labels, -100), "attention_mask": (list(map(torch.ones_like, ids)), 0)}
    return {name: pad_sequence(each, True, filler, "left") for name, (each, filler) in columns.items()}


THREE = [{"input_ids": [1, 2, 3]}, {"input_ids": [4]}, {"input_ids": [5, 6]}]


def first_batch(rows, **options):
    loader = Loader(rows, len(rows), shuffle=False, **options)
    return {name: values.tolist() for name, values in next(iter(loader)).items()}, loader


def test_the_layouts():
    assert first_batch(THREE, balance=Balance("flat"))[0] == {
        "input_ids": [[1, 2, 3, 4, 5, 6]],
        "position_ids": [[0, 1, 2, 0, 0, 1]],
        "labels": [[-100, 2, 3, -100, -100, 6]],
    }
    assert first_batch(THREE, balance=True)[0] == {
        "input_ids": [[1, 2, 3], [4, 0, 0], [5, 6, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 1, 0]],
        "labels": [[1, 2, 3], [4, -100, -100], [5, 6, -100]],
    }


def test_rows_lose_the_padding_that_they_were_saved_with():
    rows = [
        {"input_ids": [9, 9, 1, 2], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [3, 9, 9, 9], "attention_mask": [1, 0, 0, 0]},
    ]
    for data in (rows, Dataset.from_list(rows), Dataset.from_list(rows).with_format("torch")):
        assert first_batch(data, balance={"layout": "flat"})[0]["input_ids"] == [[1, 2, 3]]
        assert first_batch(data, balance=Balance("padded"))[0]["input_ids"] == [[1, 2], [3, 0]]


def test_rows_that_were_packed_in_advance_keep_their_borders():
    rows = [{"input_ids": [1, 2, 3], "position_ids": [0, 0, 1]}, {"input_ids": [4], "position_ids": [0]}]
    assert first_batch(rows, balance=Balance("flat"))[0]["position_ids"] == [[0, 0, 1, 0]]
    batch, loader = first_batch(rows, balance=Balance("padded"))
    assert "attention_mask" not in batch
    assert (batch["labels"], loader.loss_weight) == ([[-100, -100, 3], [-100, -100, -100]], 1)


def test_rows_whose_positions_do_not_restart_are_not_joined():
    rows = [{"input_ids": [1, 2], "position_ids": [0, 1]}, {"input_ids": [3, 4], "position_ids": [2, 3]}]
    with pytest.raises(ConfigError, match="do not start at 0"):
        first_batch(rows, balance=Balance("flat"))
    assert first_batch(rows, balance=Balance("padded"))[0]["position_ids"] == [[0, 1], [2, 3]]


def test_a_collate_fn_pads_by_default_and_its_padding_is_taken_out_for_the_flat_layout():
    assert first_batch(THREE, balance=True, collate_fn=pads)[0]["input_ids"] == [[1, 2, 3], [0, 0, 4], [0, 5, 6]]
    batch, loader = first_batch(THREE, balance=Balance("flat"), collate_fn=pads)
    assert batch["input_ids"] == [[1, 2, 3, 4, 5, 6]]
    assert batch["labels"] == [[-100, 2, -100, -100, -100, -100]]
    with pytest.raises(ConfigError, match="has 1 labels, but its rows have 3"):
        _ = loader.loss_weight


def test_padding_on_the_left_adds_no_label():
    def collate_fn(rows):
        batch = pads(rows)
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    batch, loader = first_batch(THREE, balance=True, collate_fn=collate_fn)
    assert batch["labels"] == [[1, 2, 3], [-100, -100, -100], [-100, -100, 6]]
    assert loader.loss_weight == 1


def test_rows_with_one_class_each_weigh_by_their_number():
    rows = [{"input_ids": [1] * length, "label": 1} for length in (9, 1, 1, 1)]
    loader = Loader(rows, 2, grad_accum_steps=2, balance=True, collate_fn=len)
    assert [(count, loader.loss_weight) for count in loader] == [(3, 1.5), (1, 0.5)]


@pytest.mark.parametrize("kind", ["table", "stream", "concat"])
def test_stats_tell_what_balance_gains_whether_it_is_on_or_off(kind):
    def run(balance):
        def rank(topology):
            data, options = DATA[kind]()
            with Job(2, 4, 2).loader(data, topology, balance=balance, **options) as loader:
                assert "padding" not in loader.stats()
                loader.suit_model(1, "padded")
                step = [samples_of(batch) for batch in islice(loader, 2)]
                return step, loader.stats() if topology.rank == 0 else None

        (own, stats), (other, _) = run_threads(2, rank)
        return own + other, stats

    (batches, off), (_, on) = run(None), run(True)
    lengths = [[len(ids) * (ids != (0,)) for ids, _ in batch] for batch in batches]
    assert off["padding"] == pytest.approx(1 - sum(map(sum, lengths)) / sum(4 * max(each) for each in lengths))
    for name in ("padding", "imbalance"):
        assert (off[name], off[f"balanced_{name}"]) == (on[f"unbalanced_{name}"], on[name])
    assert on["imbalance"] >= 1
    assert on["padding"] < off["padding"] or on["imbalance"] < off["imbalance"]


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([{"text": "a"}] * 4, {}, DataError, "Tokenize the data before"),
        ([1, 2, 3, 4], {}, DataError, "must be a dict"),
        ([{"input_ids": [1, 2], "labels": [1]}] * 4, {}, DataError, "'labels' must hold one number for each token"),
        ([{"input_ids": [1, 2], "labels": 1}] * 4, {}, DataError, '"padded" with a collate_fn'),
        (THREE * 2, {"collate_fn": list}, ConfigError, 'layout="padded"'),
        (THREE * 2, {"collate_fn": lambda rows: {"input_ids": [[1, 2]]}}, ConfigError, "no position_ids"),
    ],
)
def test_rows_that_cannot_be_balanced_are_refused_and_do_no_harm_without_balance(rows, options, error, message):
    for data in (rows, Files([4], change=lambda row: rows[row["id"]])):
        with pytest.raises(error, match=message):
            list(Loader(data, 2, balance=Balance("flat"), **options))
        loader = Loader(data, 2, **options)
        assert [loader.stats()["position"] for _ in loader][:2] == [2, 4]


def test_loss_weight_says_when_there_is_none():
    loader = Loader([{"text": "a"}], 1)
    with pytest.raises(ConfigError, match="none yet"):
        _ = loader.loss_weight
    next(iter(loader))
    with pytest.raises(ConfigError, match="input_ids"):
        _ = loader.loss_weight


@pytest.mark.parametrize("data", [Rows, lambda: Files([20, 20])])
def test_ranks_must_balance_alike(data):
    def rank(topology):
        return list(Loader(data(), 2, topology=topology, balance=Balance(hidden_size=1 + topology.rank)))

    with pytest.raises(TopologyError, match="differ in balance"):
        run_threads(2, rank)
