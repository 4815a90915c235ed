"""Weights by size, caps on passes, and schedule points in tokens."""

from collections import Counter
from functools import cache
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import ConfigError, DataError, Loader, Pack, StateError, mix
from samestep.config.model import parse_config
from samestep.order.mixing import expected_caps
from samestep.order.weights import TokenScale
from tests.support.data import Files, Job, through_json


def source(first, sizes):
    return Files(sizes, change=lambda row: {"id": first + row["id"]})


def documents(token, count, length):
    return [{"input_ids": [token] * length}] * count


def capped(b=2, c=3, a=None):
    sources = {"a": (source(0, [90, 30]), {0: 1, 150: 4}), "b": (source(1000, [9, 0, 14]), 5)}
    caps = {name: most for name, most in {"a": a, "b": b, "c": c}.items() if most}
    return mix(sources | {"c": ([{"id": 2000 + n} for n in range(17)], 2)}, max_passes=caps)


OPTIONS = {"repeat": True, "lanes": 6, "shuffle_buffer": 24}


def test_a_capped_source_gives_each_row_so_many_times_and_the_others_take_over():
    trained, _ = Job(1, 4).run(capped(), 100, **OPTIONS)
    assert {n: count for n, count in Counter(trained).items() if n >= 1000} == {
        **dict.fromkeys(range(1000, 1023), 2),
        **dict.fromkeys(range(2000, 2017), 3),
    }
    last_b = max(place for place, n in enumerate(trained) if 1000 <= n < 2000)
    assert last_b == pytest.approx(46 * 8 / 5, abs=3)
    assert sum(n >= 2000 for n in trained[last_b + 3 : last_b + 33]) == pytest.approx(20, abs=1)
    caps = expected_caps(capped().phases(TokenScale(None), {}), {1: 46, 2: 51}, {})
    assert caps[2].index == pytest.approx(max(place for place, n in enumerate(trained) if n >= 2000), abs=4)


@cache
def unbroken():
    return Job(1, 1).run(capped(), 370, **OPTIONS)[0]


@settings(max_examples=12, deadline=None)
@given(st.integers(0, 20), st.sampled_from([Job(1, 12), Job(3, 2, 2), Job(2, 1, 1, 2)]), st.sampled_from([0, 70]))
def test_caps_are_found_at_the_same_place_by_any_job(stop, job, skipped):
    options = OPTIONS | {"skip": [[40, 40 + skipped]] if skipped else []}
    first, state = job.run(capped(), stop * 12 // (job.ranks * job.micro_batch_size), **options)
    rest, _ = Job(1, 6).run(capped(), 50 - 2 * stop, state, **options)
    assert first + rest == unbroken()[:40] + unbroken()[40 + skipped : 300 + skipped]


def test_seeking_and_showing_go_past_a_cap():
    whole, _ = Job(1, 4).run(capped(), 60, **OPTIONS)
    loader = Loader(capped(), 4, **OPTIONS)
    assert [sample.row["id"] for sample in loader.samples(60, 200)] == whole[60:200]
    loader.seek(200)
    assert next(iter(loader))["id"].tolist() == whole[200:204]
    assert loader.shares() == {"a": 1, "b": 0, "c": 0}


def test_a_cap_may_change_until_it_matters_and_then_needs_a_revision():
    _, early = Job(1, 4).run(capped(), 5, **OPTIONS)
    assert Job(1, 4).run(capped(b=4), 50, early, **OPTIONS)[0] == Job(1, 4).run(capped(b=4), 55, **OPTIONS)[0][20:]
    for steps, most in ((30, 3), (30, None), (15, 1)):
        _, state = Job(1, 4).run(capped(), steps, **OPTIONS)
        with pytest.raises(StateError, match=r"max_passes of 'b'.*revise_at"):
            Loader(capped(b=most), 4, **OPTIONS).load_state_dict(state)
        loader = Loader(capped(b=most), 4, revise_at=4 * steps, **OPTIONS)
        loader.load_state_dict(through_json(state))
        given = Counter(n for batch in islice(loader, 40) for n in batch["id"].tolist() if 1000 <= n < 2000)
        assert given.total() > 46 if most is None else given == dict.fromkeys(range(1000, 1023) if most == 3 else (), 1)
        Loader(capped(b=most), 4, **OPTIONS).load_state_dict(through_json(loader.state_dict()))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "collate_fn": list}], ids=["plain", "workers"])
def test_the_step_that_no_source_can_fill_is_an_error(options):
    loader = Loader(capped(a=1), 4, **OPTIONS, **options)
    with pytest.raises(DataError, match="ends at position 217"):
        list(iter(loader))
    assert loader.position == 216


def shares(loader, batches):
    tokens = Counter(token for batch in islice(loader, batches) for token in batch["input_ids"].flatten().tolist())
    return [tokens[token] / tokens.total() for token in (1, 2)]


@pytest.mark.parametrize(("temperature", "expected"), [(1, 0.9), (2, 0.75)])
def test_the_weight_size_follows_the_tokens(temperature, expected):
    sources = {"long": (documents(1, 100, 90), "size"), "short": (documents(2, 500, 2), "size")}
    loader = Loader(mix(sources, temperature=temperature), 10, pack=Pack(10), repeat=True)
    assert shares(loader, 40) == pytest.approx([expected, 1 - expected], abs=0.01)


def test_a_resume_goes_by_the_recorded_sizes_and_a_revision_estimates_anew(monkeypatch):
    def data(rows):
        return mix({"a": (source(0, [90, 30]), "size"), "b": (source(1000, rows), "size")})

    whole, _ = Job(1, 4).run(data([40]), 30, **OPTIONS)
    first, state = Job(2, 2).run(data([40]), 10, **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr("samestep.feeds.stream.weighting.estimate", None)
        assert first + Job(1, 4).run(data([40]), 20, state, **OPTIONS)[0] == whole
    loader = Loader(data([40, 80]), 4, revise_at=40, **OPTIONS)
    loader.load_state_dict(state)
    assert loader.shares() == {"a": 0.5, "b": 0.5}


def test_a_point_in_tokens_holds_when_a_revision_makes_the_samples_longer():
    def loader_of(length, **options):
        sources = {"a": (documents(1, 99, 7), {0: 1, "1.2K tokens": 0}), "b": (documents(2, 99, 7), 1)}
        return Loader(mix(sources), 2, pack=Pack(length), repeat=True, **options)

    loader = loader_of(10)
    assert [shares(loader, 60), shares(loader, 10)] == [[0.5, 0.5], [0, 1]]
    shares(loader := loader_of(10), 20)
    (longer := loader_of(40, revise_at=40)).load_state_dict(loader.state_dict())
    (resumed := loader_of(40)).load_state_dict(through_json(longer.state_dict()))
    assert [shares(resumed, 10), shares(resumed, 10)] == [[0.5, 0.5], [0, 1]]


def test_a_config_source_without_a_weight_beside_size_goes_by_size():
    data = {"a": {"path": "json", "weight": {"0": "size", "9": 2, "1B tokens": 1}}, "b": {"path": "json"}}
    phases = parse_config({"data": data}).mix(str).phases(TokenScale(1000), {"a": 30, "b": 10})
    assert [phase.start for phase in phases] == [0, 9, 1_000_000]
    assert phases[0].shares == pytest.approx((0.75, 0.25))


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ({0: 1, "2 B": 2}, {}, "2.5B tokens"),
        ({0: 1, "2B tokens": 2}, {}, 'needs "pack"'),
        ("Size", {}, 'or "size"'),
        (1, {"temperature": 2}, "has no effect"),
        (1, {"max_passes": {"a": 1.5}}, "whole number"),
        (1, {"max_passes": {"c": 1}}, "no source"),
    ],
)
def test_bad_weights_are_refused(weight, options, message):
    with pytest.raises(ConfigError, match=message):
        Loader(mix({"a": ([1], weight), "b": ([2], 1)}, **options), 1, repeat=True)


def test_a_revision_says_that_a_stopped_source_stays_so():
    _, state = Job(1, 4).run(capped(), 25, **OPTIONS)
    loader = Loader(capped(c=9), 4, revise_at=100, seed=1, **OPTIONS)
    loader.load_state_dict(state)
    assert [note[:3] for note in loader.revisions[0][1] if "has made its max_passes" in note] == ["'b'"]


def test_points_that_are_past_keep_their_order_when_revisions_change_the_length():
    def loader_of(length, **options):
        sources = {"a": (documents(1, 99, 7), {0: 1, "50 tokens": 0, 10: 1}), "b": (documents(2, 99, 7), 1)}
        return Loader(mix(sources), 2, pack=Pack(length), repeat=True, **options)

    shares(loader := loader_of(10), 10)
    for position in (20, 40):
        state = through_json(loader.state_dict())
        (loader := loader_of(position * 10, revise_at=position)).load_state_dict(state)
        assert shares(loader, 10) == [0.5, 0.5]
