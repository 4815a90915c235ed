import itertools
import json
import struct
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samestep
from samestep import ConfigError, Damaged, DataError, Loader, Pack, StateError, Topology
from samestep.config.build import build_loader
from samestep.config.model import Config
from samestep.sources import Visit
from samestep_adapters.datasets.tokens.borders import Listed
from tests.adapters.datasets.support import check_marks, loaded

END, GPT2 = 7, "openai-community/gpt2"


def documents(count, seed=0, longest=60):
    generator = np.random.default_rng(seed)
    return [[*generator.integers(10, 50_000, n).tolist(), END] for n in generator.integers(2, longest, count)]


def joined(rows):
    return list(itertools.chain.from_iterable(rows))


def sentences(row):
    return [3, len(row) - 3] if len(row) > 30 else [len(row)] * bool(row)


def megatron(folder, name, rows):
    """A test below holds this to Megatron's own writer. Importing that here would patch torch for all other tests."""
    np.array(joined(rows), "<u2").tofile(path := folder / f"{name}.bin")
    lengths, firsts = np.array(joined(map(sentences, rows)), "<i4"), np.cumsum([0, *(len(sentences(r)) for r in rows)])
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(firsts))
    arrays = lengths, (2 * (lengths.cumsum() - lengths)).astype("<i8"), firsts.astype("<i8")
    (folder / f"{name}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    return path


def datatrove(folder, name, rows, dtype="<u4"):
    np.array(joined(rows), dtype).tofile(path := folder / f"{name}.ds")
    np.cumsum(list(map(len, rows))).astype("<u8").tofile(f"{path}.index")
    return path


def llm_c(folder, name, rows):
    header = np.array([20240520, 1, len(joined(rows))] + [0] * 253, "<i4")
    (path := folder / f"{name}.bin").write_bytes(header.tobytes() + np.array(joined(rows), "<u2").tobytes())
    return path


def numpy_file(folder, name, rows):
    np.save(path := folder / f"{name}.npy", np.array(joined(rows), ">i8"))
    return path


def olmo(folder, name, rows):
    np.array(joined(rows), "<u4").tofile(path := folder / f"{name}.npy")
    return path


WRITERS = {
    megatron: {},
    datatrove: {},
    llm_c: {"eos_token_id": END},
    numpy_file: {"eos_token_id": END},
    olmo: {"eos_token_id": END, "dtype": np.uint32},
}
each_format = pytest.mark.parametrize("write", WRITERS)


def ids(data, **options):
    return [row["input_ids"] for row in loaded(data, **options)]


def visited(stream, visit, size=500):
    pieces = stream.visit(visit, None, size=size, pass_index=0)
    return [
        each for p in pieces for each in zip(p.trace.numbers.tolist(), p.rows["input_ids"].to_pylist(), strict=True)
    ]


def configured(**config):
    return build_loader(Config.of(config), None, micro_batch_size=2, grad_accum_steps=1, topology=Topology(0, 1))


@each_format
def test_a_file_gives_its_documents_wherever_it_is_cut(write, tmp_path):
    rows = documents(3000, longest=6) + documents(4000, 1)
    stream = samestep.token_files(path := write(tmp_path, "a", rows), **WRITERS[write])
    size, layout, found = path.stat().st_size, stream.layout(), []
    cuts = sorted({1, 1025, size - 1, *np.random.default_rng(0).integers(1, size, 12).tolist()})
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        visit = Visit(0, start, stop, 4000)
        found += [(layout.locate(visit, number)[1], row) for number, row in visited(stream, visit)]
    assert found == list(enumerate(rows))
    check_marks(stream, size=900, most=3)


@pytest.mark.parametrize("end", [None, END])
def test_the_rows_of_a_bare_array_do_not_depend_on_the_cuts(end, tmp_path):
    tokens = joined(documents(40, longest=200))[:-1]
    np.array(tokens, "<u2").tofile(path := tmp_path / "train.bin")
    stream = samestep.token_files(path, "uint16", row_tokens=32, eos_token_id=end)
    whole = [row for _, row in visited(stream, Visit(0))]
    assert joined(whole) == tokens
    assert max(map(len, whole)) < 64 if end else {len(row) for row in whole[:-1]} == {32}
    for cut in range(1, 2 * len(tokens), 61):
        assert [row for visit in (Visit(0, 0, cut), Visit(0, cut)) for _, row in visited(stream, visit)] == whole


@pytest.mark.parametrize("write", [megatron, olmo])
def test_a_revision_adds_a_file_and_a_filter_and_loses_no_row(write, tmp_path):
    rows = [documents(count, seed) for seed, count in enumerate([900, 40, 300])]
    paths = [write(tmp_path, f"part{number}", each) for number, each in enumerate(rows)]
    options = {"lanes": 6, "shuffle_buffer": 100, "collate_fn": list}
    with Loader(samestep.token_files(paths[:2], **WRITERS[write]), 1, **options) as loader:
        before = [tuple(row["input_ids"]) for (row,) in itertools.islice(loader, 330)]
        state = json.loads(json.dumps(loader.state_dict()))
    changed = samestep.token_files(paths, filters=[["length", ">", 20]], **WRITERS[write])
    with Loader(changed, 1, revise_at=330, **options) as loader:
        loader.load_state_dict(state)
        after = [tuple(row["input_ids"]) for (row,) in loader]
    assert Counter(after) == Counter({tuple(row) for row in joined(rows) if len(row) > 20} - set(before))


def test_another_dtype_is_refused_at_a_resume(tmp_path):
    path = olmo(tmp_path, "a", documents(50))
    with Loader(samestep.token_files(path, "uint32", row_tokens=8), 1) as loader:
        state = loader.state_dict()
    with pytest.raises(StateError, match="int32"), Loader(samestep.token_files(path, "int32", row_tokens=8), 1) as new:
        new.load_state_dict(state)


def test_empty_documents_and_files_give_no_rows(tmp_path):
    megatron(tmp_path, "a", [[], [1, 2], [], [3], []])
    megatron(tmp_path, "b", [])
    assert ids(samestep.token_files(tmp_path / "*")) == ids(samestep.token_files(tmp_path / "a")) == [[1, 2], [3]]
    assert visited(samestep.token_files(tmp_path / "a.bin"), Visit(0)) == [(1, [1, 2]), (3, [3])]


MEGATRON_WRITES = """
import json, sys, numpy, torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
documents, sequences = IndexedDatasetBuilder("real.bin", numpy.uint16), IndexedDatasetBuilder("unended.bin")
for row, sentences in json.load(sys.stdin):
    documents.add_document(torch.tensor(row), sentences)
    sequences.add_item(torch.tensor(row))
documents.finalize("real.idx")
sequences.finalize("unended.idx")
"""


def test_the_files_that_megatron_writes_give_their_documents(tmp_path):
    rows = [[], *documents(30), []]
    given = json.dumps([(row, sentences(row)) for row in rows]).encode()
    subprocess.run([sys.executable, "-c", MEGATRON_WRITES], input=given, cwd=tmp_path, check=True)
    megatron(tmp_path, "ours", rows)
    for suffix in ".bin", ".idx":
        assert (tmp_path / f"real{suffix}").read_bytes() == (tmp_path / f"ours{suffix}").read_bytes()
    assert ids(samestep.token_files(tmp_path / "real")) == ids(samestep.token_files(tmp_path / "unended")) == rows[1:-1]


def test_a_matrix_gives_its_rows_and_datatrove_its_loss_mask(tmp_path):
    np.save(tmp_path / "a.npy", matrix := np.arange(12).reshape(4, 3))
    assert ids(samestep.token_files(tmp_path / "a.npy")) == matrix.tolist()
    path = datatrove(tmp_path, "b", [[1, 2, 3], [4, 5]], "<u2")
    (tmp_path / "b.ds.loss").write_bytes(bytes([1, 0, 1, 1, 1]))
    batch = next(iter(Loader(samestep.token_files(path), 1, shuffle=False, pack=Pack(5))))
    assert batch["labels"].tolist() == [[-100, -100, 3, -100, 5]]


@each_format
def test_a_file_that_is_cut_off_is_damage(write, tmp_path):
    bad, good = write(tmp_path, "a", documents(20)), write(tmp_path, "b", rows := documents(20, 1))
    bad.write_bytes(bad.read_bytes()[:-3])
    with pytest.raises(Damaged, match=rf"{bad.name}.*cut off"):
        samestep.token_files(bad, **WRITERS[write])
    assert ids(samestep.token_files([bad, good], **WRITERS[write]), skip_bad_units=True) == rows


def test_an_index_that_is_wrong_or_missing_is_an_error(tmp_path):
    paths = [megatron(tmp_path, name, documents(20, seed)) for seed, name in enumerate("ab")]
    (index := tmp_path / "b.idx").write_bytes((tmp_path / "a.idx").read_bytes())
    with pytest.raises(DataError, match=r"b\.bin: It has .* bytes, but the \.idx file"):
        ids(samestep.token_files(paths))
    index.write_bytes(index.read_bytes()[:-8])
    with pytest.raises(Damaged, match="its header calls for"):
        samestep.token_files(paths[1])
    index.unlink()
    with pytest.raises(DataError, match=r"b\.bin.*index is missing"):
        ids(samestep.token_files(paths, "uint16"))


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (olmo, {}, 'cannot be known.*set "dtype"'),
        (olmo, {"dtype": "uint16"}, "every second token is 0"),
        (olmo, {"dtype": "float32"}, "'dtype' must be"),
        (olmo, {"dtype": ">u4"}, "little-endian"),
        (llm_c, {"eos_token_id": 100_257}, "cannot hold"),
        (megatron, {"dtype": "uint32"}, "It holds uint16"),
        (megatron, {"eos_token_id": END}, "no effect"),
        (megatron, {"vocab_size": 100}, r"a\.bin: Its token 0 has the id \d+, which is outside the vocabulary of 100"),
        (megatron, {"filters": [["stars", ">", 3]]}, '"length" alone'),
    ],
)
def test_options_that_do_not_fit_are_refused(write, options, message, tmp_path):
    with pytest.raises((ConfigError, DataError), match=message):
        ids(samestep.token_files(write(tmp_path, "a", documents(40)), **options))


def test_wide_tokens_are_not_read_in_halves_if_most_ids_are_large(tmp_path):
    with pytest.raises(DataError, match="wider type"):
        samestep.token_files(olmo(tmp_path, "a", [range(100_000, 101_000)]), "uint16")


def test_a_row_without_ids_does_not_hide_an_id_outside_the_vocabulary(tmp_path):
    pq.write_table(pa.table({"input_ids": [[1, 99], None]}), path := tmp_path / "a.parquet")
    with pytest.raises(DataError, match="has the id 99"):
        next(iter(configured(data={"a": {"path": "parquet", "data_files": str(path), "vocab_size": 50}})))


def test_a_pattern_must_match_token_files_alone(tmp_path):
    with pytest.raises(DataError, match="No token file matches"):
        samestep.token_files(tmp_path / "*.bin")
    (tmp_path / "meta.pkl").write_bytes(b"ab")
    with pytest.raises(ConfigError, match=r"meta\.pkl"):
        samestep.token_files(tmp_path / "*", "uint16")


def test_token_files_text_and_ids_in_parquet_share_a_pack_and_a_vocabulary(tmp_path):
    path, table = megatron(tmp_path, "a", [[11, 12, 13]] * 50), tmp_path / "ids.parquet"
    (tmp_path / "a.txt").write_text("Hello world\n" * 50)
    pq.write_table(pa.table({"input_ids": pa.array([[21, 22, 23]] * 50, pa.list_(pa.uint64()))}), table)
    formats = {"tokens": path, "text": tmp_path / "a.txt", "parquet": table}
    data = {name: {"path": name, "data_files": str(file)} for name, file in formats.items()}
    config = {"data": data, "tokenizer": GPT2, "pack": {"seq_length": 3}, "repeat": True}
    with configured(**config) as loader:
        batches = [batch["input_ids"] for batch in itertools.islice(loader, 9)]
    assert not any(batch.is_floating_point() for batch in batches)
    found = {tuple(row) for batch in batches for row in batch.tolist()}
    assert found == {(11, 12, 13), (15496, 995, 50256), (21, 22, 23)}

    pq.write_table(pa.table({"input_ids": [[21, 22, 50257]] * 50}), table)
    with pytest.raises(DataError, match=r"ids\.parquet has the id 50257"), configured(**config) as loader:
        next(iter(loader))
    data["parquet"]["vocab_size"] = 50258
    megatron(tmp_path, "a", [[60000]])
    with pytest.raises(DataError, match=r"a\.bin has the id 60000"), configured(**config) as loader:
        list(itertools.islice(loader, 9))
    with pytest.raises(DataError, match="vocabulary of 23"):
        next(iter(configured(data={"ids": data["parquet"] | {"vocab_size": 23}})))


@pytest.mark.parametrize("write", [megatron, olmo])
def test_the_holdout_and_a_pass_make_up_the_files(write, tmp_path):
    rows = [documents(count, seed) for seed, count in enumerate([700, 3, 200])]
    paths = [write(tmp_path, f"part{number}", each) for number, each in enumerate(rows)]
    data = samestep.token_files(paths, filters=[["length", ">", 9]], **WRITERS[write])
    with Loader(data, 1, holdout=100, lanes=8, collate_fn=list) as loader:
        held = [row["input_ids"] for (row,) in loader.validation()["data"]]
        assert len(held) == 100
        assert sorted(held + [row["input_ids"] for (row,) in loader]) == sorted(r for r in joined(rows) if len(r) > 9)


def test_an_index_is_searched_rightly_however_uneven_its_documents():
    generator = np.random.default_rng(0)
    lengths = np.concatenate([np.zeros(5000), generator.integers(0, 3, 20_000), [10**9], np.zeros(5000), [1] * 9000])
    places = np.append(0, lengths.cumsum()).astype(np.int64)
    borders = Listed(lambda first, last: places[first : last + 1], len(lengths), places[-1])
    for start in np.clip(generator.choice(places, 300) + generator.integers(-1, 2, 300), 0, places[-1]):
        assert borders.rows_before(start) == places.searchsorted(start)


def test_an_index_that_changes_during_a_run_is_refused(tmp_path):
    stream = samestep.token_files(datatrove(tmp_path, "a", [[1, 2], [3]]))
    datatrove(tmp_path, "a", [[1], [2, 3]])
    with pytest.raises(DataError, match="changed since the run started"):
        ids(stream)
