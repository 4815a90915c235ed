import random

import pytest

import samestep
from samestep import ConfigError, DataError, Pack
from tests.support.chat import documents_of

SIZE = 8


def examples(seed):
    """Tokens count up through all rows. A fifth of the rows are plain documents, and some have no label."""
    draw, rows, first = random.Random(seed), [], 1
    for _ in range(80):
        length, share = draw.randint(2, 30), draw.choice([0, 0.1, 0.3, 0.6, 1])
        mask = [int(draw.random() < share) for _ in range(length)]
        rows.append({"input_ids": list(range(first, first := first + length)), "loss_mask": mask})
    return rows


def as_labels(row):
    pairs = zip(row["input_ids"], row["loss_mask"], strict=True)
    return {"input_ids": row["input_ids"], "labels": [token if mask else -100 for token, mask in pairs]}


def kept_pieces(row, overflow):
    ids, mask = row["input_ids"], row["loss_mask"]
    starts = range(0, len(ids), SIZE)
    if not all(mask[1:]):
        starts = {"split": starts, "drop": starts[: len(ids) <= SIZE]}.get(overflow, starts[:1])
        starts = [start for start in starts if any(mask[start + 1 : start + SIZE])]
    return [ids[start : start + SIZE] for start in starts]


@pytest.mark.parametrize("form", [dict, as_labels])
@pytest.mark.parametrize("overflow", [None, "truncate", "split", "drop"])
def test_overflow_decides_on_examples_and_plain_documents_are_split(overflow, form):
    for seed in range(3):
        rows, pack = examples(seed), Pack(SIZE, method="best_fit", overflow=overflow)
        loader = samestep.Loader(list(map(form, rows)), 1, pack=pack, shuffle_buffer=5 + 30 * seed)
        batches, expected = list(loader), [kept_pieces(row, overflow) for row in rows]
        found = [each["input_ids"] for batch in batches for each in documents_of(batch)]
        assert sorted(found) == [piece for pieces in expected for piece in pieces if len(piece) > 1]
        assert sum(int(batch["input_ids"].count_nonzero()) for batch in batches) == sum(map(len, sum(expected, [])))  # noqa: RUF017
        left = [sum(map(len, pieces)) / len(row["input_ids"]) for row, pieces in zip(rows, expected, strict=True)]
        stats = loader.stats()
        assert (stats["data/truncated"], stats["data/left_out"]) == (sum(0 < each < 1 for each in left), left.count(0))


def test_concat_keeps_every_token_unless_overflow_is_set():
    def tokens(**options):
        loader = samestep.Loader(examples(0), 1, pack=Pack(SIZE, **options), drop_last=False)
        return sorted(token for batch in loader for token in batch["input_ids"][0].tolist() if token)

    assert tokens() == [token for row in examples(0) for token in row["input_ids"]]
    assert tokens(overflow="drop") == tokens(method="best_fit", overflow="drop") != tokens()


def test_overflow_can_be_an_error_and_is_part_of_the_order():
    def loader(overflow):
        return samestep.Loader(examples(0), 1, pack=Pack(SIZE, method="best_fit", overflow=overflow))

    with pytest.raises(DataError, match=r"An example has \d+ tokens, and a sample holds 8"):
        list(loader("error"))
    with pytest.raises(samestep.StateError, match="overflow"):
        loader("drop").load_state_dict(loader("split").state_dict())
    with pytest.raises(ConfigError, match="Did you mean 'truncate'"):
        loader("truncat")
