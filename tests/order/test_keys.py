import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samestep.order.keys import key, permute

seeds = st.integers(0, 2**64 - 1)


@given(st.integers(1, 20_000) | st.sampled_from([4096, 4097, 16384, 16385]), seeds)
def test_every_value_comes_once(count, seed):
    assert np.array_equal(np.sort(permute(np.arange(count), count, seed)), np.arange(count))


@given(st.integers(2**31, 2**62), seeds)
def test_huge_counts_do_not_overflow(count, seed):
    values = permute(np.r_[0:500, count - 500 : count], count, seed)
    assert len(set(values.tolist())) == 1000
    assert 0 <= values.min() < count // 10 < count - count // 10 < values.max() < count


def test_a_row_is_equally_likely_anywhere():
    for count in (5, 5000):
        firsts = [permute(np.array([0]), count, key(seed))[0] * 5 // count for seed in range(2000)]
        assert (abs(np.bincount(firsts) - 400) < 70).all()


def test_neighbours_in_the_order_are_unrelated():
    values = permute(np.arange(100_000), 10**9, key(0))
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.02
