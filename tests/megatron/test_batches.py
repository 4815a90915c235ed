"""Token rows with more columns than `GPTDataset` knows of, packed rows, and rows that are no token rows."""

import pytest
import torch

import samestep
from samestep.hooks.gpt_batches import BatchForm
from samestep.megatron.batches import TokenRows

EOD = 9


def converter(length, *, column=None, **flags):
    off = dict.fromkeys(["eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_attention_mask"], False)
    return TokenRows(BatchForm(length, EOD, -1, **off | flags), 10, column)


def lists(batch):
    return {name: tensor.tolist() for name, tensor in batch.items()}


def packed(documents, length, method):
    pack = samestep.Pack(length, method=method)
    return next(iter(samestep.Loader([{"input_ids": each} for each in documents], 1, shuffle=False, pack=pack)))


def test_packed_documents_get_their_borders_and_no_loss_across_them_or_on_padding():
    convert = converter(8, column="input_ids", inter_document_masking=True, create_attention_mask=True)
    batch = convert(packed([[1, 2, 3, 4], [5, 6]], 8, "best_fit"))
    assert batch["cu_seqlens"].dtype == batch["max_seqlen"].dtype == torch.int32
    assert lists(batch) == {
        "tokens": [[1, 2, 3, 4, 5, 6, 0, 0]],
        "labels": [[2, 3, 4, 5, 6, 0, 0, 0]],
        "loss_mask": [[1, 1, 1, 0, 1, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 0, 1]],
        "cu_seqlens": [[0, 4, 6, 8, 8, 8, 8, 8, 8]],
        "max_seqlen": [4],
    }


def test_packed_positions_and_attention_follow_megatrons_flags():
    batch = packed([[1, 2], [3, 4, 5]], 5, "concat")
    plain = converter(4, column="input_ids", create_attention_mask=True)(batch)
    assert plain["position_ids"].tolist() == [[0, 1, 2, 3]]
    assert plain["attention_mask"][0, 0, 3].tolist() == [False] * 4
    flags = {"create_attention_mask": True, "reset_attention_mask": True, "reset_position_ids": True}
    reset = converter(4, column="input_ids", **flags)(batch)
    assert reset["position_ids"].tolist() == [[0, 1, 0, 1]]
    assert reset["attention_mask"][0, 0, 3].tolist() == [True, True, False, False]
    assert reset["labels"].tolist() == [[2, 3, 4, 5]] and reset["loss_mask"].tolist() == [[1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("column", "values", "loss_mask"),
    [
        ("labels", [-100, -100, 3, 4], [0, 1, 1]),
        ("attention_mask", [1, 1, 1, 0], [1, 1, 0]),
        ("loss_mask", [0.0, 0.5, 0.0, 1.0], [0.5, 0, 1]),
    ],
)
def test_columns_in_the_form_of_transformers_reach_the_loss_mask(column, values, loss_mask):
    batch = converter(3)({"input_ids": torch.tensor([[1, 2, 3, 4]]), column: torch.tensor([values])})
    expected = {"tokens": [[1, 2, 3]], "labels": [[2, 3, 4]], "position_ids": [[0, 1, 2]], "loss_mask": [loss_mask]}
    assert lists(batch) == expected


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
@pytest.mark.parametrize(("column", "pack"), [("input_ids", False), ("tokens", False), ("tokens", True)])
def test_a_loaders_masks_reach_the_loss_mask_with_the_shift(name, column, pack):
    rows = [{column: [1, 2, 3, 4, 5], name: [0, 0, 1, 0, 1]}]
    loader = samestep.Loader(rows, 1, pack=samestep.Pack(5, column) if pack else None)
    batch = converter(4, column=column if pack else None)(next(iter(loader)))
    assert batch["labels"].tolist() == [[2, 3, 4, 5]] and batch["loss_mask"].tolist() == [[0, 1, 0, 1]]


def test_a_mask_of_another_length_is_refused():
    with pytest.raises(samestep.DataError, match="'loss_mask' says which tokens to train on"):
        converter(2)({"tokens": torch.tensor([[1, 2, 3]]), "loss_mask": torch.tensor([[0, 1]])})


def test_aligned_columns_travel_along_and_others_are_left_out():
    rows = {
        "tokens": torch.tensor([[1, 2, 3]]),
        "kind": torch.tensor([[7, 8, 9]]),
        "id": torch.tensor([5]),
        "url": ["a"],
    }
    batch = converter(2)(rows)
    assert batch["kind"].tolist() == [[7, 8]] and "id" not in batch and "url" not in batch


def test_a_stream_of_bare_rows_is_converted():
    assert converter(2)(torch.tensor([[1, 2, 3]]))["labels"].tolist() == [[2, 3]]


@pytest.mark.parametrize("names", [("tokens", "labels"), ("image",)])
def test_batches_that_are_not_token_rows_pass_unchanged(names):
    batch = dict.fromkeys(names, torch.ones(1, 7))
    assert converter(3)(batch) is batch


def test_batches_share_no_memory():
    convert, rows = converter(2, create_attention_mask=True), torch.tensor([[1, 2, 3]])
    first = convert(rows)
    expected = lists(first)
    for tensor in first.values():
        tensor.fill_(1)
    assert lists(convert(rows)) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (torch.ones(2, 7, dtype=torch.int64), r"4 or 3 token ids.*\(7,\).*pack"),
        ([torch.ones(4), torch.ones(2)], r"\(2,\), \(4,\).*pack"),
        (torch.ones(1, 4), "whole numbers"),
        (torch.tensor([[1, 2, 10, 3]]), "token id 10.*10 entries"),
        (torch.tensor([[1, 2, -5, 3]]), "token id -5"),
    ],
)
def test_rows_that_the_model_cannot_take_are_refused(rows, message):
    with pytest.raises(samestep.DataError, match=message):
        converter(3)({"input_ids": rows})
