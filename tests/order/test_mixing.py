from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import ConfigError, DataError, Loader, StateError, mix
from samestep.order.mixing import Turns
from samestep.order.weights import TokenScale
from tests.support.data import Files, Job

weights = st.sampled_from([0, 0.001, 0.02, 0.3, 1, 7, 500])
schedules = st.builds(lambda first, later: later | {0: first}, weights, st.dictionaries(st.integers(1, 1500), weights))


def rows(first, count):
    return [{"id": n} for n in range(first, first + count)]


def largest_lag(schedules_, count=2000):
    names = [f"{i:02}" for i in range(len(schedules_))]
    written = mix({name: (None, each) for name, each in zip(names, schedules_, strict=True)})
    phases = written.phases(TokenScale(None), {})
    sources, _ = Turns(phases, 0, [0] * len(names)).at(np.arange(count))
    table = np.zeros((count, len(names)))
    for source, schedule in enumerate(schedules_):
        for start in sorted(schedule):
            table[start:, source] = schedule[start]
    owed = np.cumsum(table / table.sum(axis=1, keepdims=True), axis=0)
    return abs(np.cumsum(np.eye(len(names))[sources], axis=0) - owed).max()


@given(st.lists(weights, min_size=1, max_size=50))
def test_each_source_stays_within_one_sample_of_its_share(constants):
    assert largest_lag([{0: weight} for weight in [0.1, *constants]]) <= 1 + 1e-6


@settings(max_examples=60)
@given(st.lists(schedules, min_size=1, max_size=12))
def test_each_source_stays_within_two_samples_under_a_schedule(changing):
    assert largest_lag([{0: 0.1}, *changing]) <= 2


def test_a_tiny_source_is_mixed_in_at_its_weight_and_reshuffled():
    data = mix({"tiny": (rows(1000, 3), 1), "large": (Files([200, 50], change=lambda row: {"id": row["id"]}), 3)})
    trained, _ = Job(2, 4, 1, 4).run(data, 30, repeat=True)
    passes = np.array([n for n in trained if n >= 1000]).reshape(20, 3)
    assert (np.sort(passes) == [1000, 1001, 1002]).all()
    assert len(set(map(tuple, passes))) > 3
    assert len({n for n in trained if n < 1000}) == 180


def test_stats_report_samples_and_passes_per_source():
    loader = Loader(mix({"a": (rows(0, 4), 1), "b": (rows(0, 12), 3)}), 40, repeat=True)
    next(iter(loader))
    expected = {"a/samples": 10, "a/passes": 2.5, "b/samples": 30, "b/passes": 2.5, "epoch": 2, "position": 40}
    assert expected.items() <= loader.stats().items()


def test_a_resume_may_change_the_weights_ahead_but_not_behind():
    def data(a):
        return mix({"b": (rows(100, 50), 1), "a": (rows(0, 50), a)})

    _, state = Job(1, 10).run(data({0: 1, 30: 0}), 2, repeat=True)
    rest, _ = Job(2, 10).run(data({0: 1, 20: 3}), 2, state, repeat=True)
    assert Counter(n < 100 for n in rest) == {True: 30, False: 10}
    assert rest == Job(1, 10).run(data({0: 1, 20: 3}), 6, repeat=True)[0][20:]
    with pytest.raises(StateError, match="'a' had 50% and now has 50%, then 75% from position 19"):
        Job().run(data({0: 1, 19: 3}), 1, state, repeat=True)


def test_fifty_sources_read_no_more_ahead_than_one():
    sources = [Files([400] * 3) for _ in range(50)]
    Job(1, 100).run(mix({f"s{i}": (each, 1) for i, each in enumerate(sources)}), 1, repeat=True, shuffle_buffer=1000)
    assert sum(len(each.read_ids) for each in sources) <= 2 * 1000, "a lane may have begun its second piece"


def test_sources_with_other_columns_need_a_collate_fn():
    data = mix({"a": (rows(0, 4), 1), "b": ([{"text": "x"}], 1)})
    with pytest.raises(DataError, match=r"'a' has the columns \['id'\], but the source 'b' has \['text'\]"):
        next(iter(Loader(data, 2, repeat=True)))
    assert next(iter(Loader(data, 2, repeat=True, shuffle=False, collate_fn=list))) == [{"id": 0}, {"text": "x"}]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "needs a dict"),
        ({"a": [1, 2]}, "pair"),
        ({"a": ([1], -1)}, "not negative"),
        ({"a": ([1], float("nan"))}, "not negative"),
        ({"a": ([1], {5: 1})}, "start at position 0"),
        ({"a": ([1], {0: 1, 9: 0})}, "0 from position 9"),
        ({"a": ([1], 1)}, "repeat=True"),
    ],
)
def test_a_bad_mix_is_refused(sources, message):
    with pytest.raises(ConfigError, match=message):
        Loader(mix(sources), 1)
