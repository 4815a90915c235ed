"""Images stay encoded until the rank that trains on them makes their batch."""

import io
import os
from itertools import islice

import datasets
import pytest
from PIL import Image

from samestep import DataError, Loader, StateError, mix
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import load, write, write_tar


def png(shade):
    Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


def parquet(folder, damaged=None):
    images = [{"bytes": b"no image" if n == damaged else png(n), "path": None} for n in range(40)]
    write(folder / "a.parquet", [{"id": n, "png": image} for n, image in enumerate(images)])
    return load(folder, "parquet").cast_column("png", datasets.Image())


def webdataset(folder, damaged=None):
    write_tar(folder / "a.tar", {f"{n:02}.png": b"no image" if n == damaged else png(n) for n in range(40)})
    return datasets.load_dataset("webdataset", data_files=f"{folder}/*.tar", split="train", streaming=True)


def shades(rows):
    return [row["png"].getpixel((0, 0)) for row in rows]


both = pytest.mark.parametrize("make", [parquet, webdataset])


@both
def test_images_are_read_encoded_and_decoded_by_a_worker(tmp_path, make):
    data = make(tmp_path)
    rows = next(open_data(data).read(0, None, size=8, pass_index=0)).rows
    assert (rows if isinstance(rows, list) else rows.to_pylist())[3]["png"]["bytes"] == png(3)
    with Loader(data, 8, collate_fn=lambda rows: (shades(rows), os.getpid()), num_workers=1) as loader:
        batches, processes = zip(*loader, strict=True)
    assert sorted(shade for batch in batches for shade in batch) == list(range(40))
    assert os.getpid() not in processes


@both
def test_a_map_gets_decoded_images_and_may_share_a_mix_with_encoded_ones(tmp_path, make):
    data = make(tmp_path).select_columns("png")
    mapped = data.map(lambda row: {"png": row["png"].point(lambda shade: shade + 100)})
    both_kinds = mix({"a": (data.with_format("torch"), 1), "b": (mapped.with_format("torch"), 1)})
    batch = next(iter(Loader(both_kinds, 80, repeat=True)))
    assert sorted(batch["png"][:, 0, 0, 0].tolist()) == [*range(40), *range(100, 140)]


@both
def test_a_damaged_image_is_named_and_the_remedy_works(tmp_path, make):
    data, options, trained = make(tmp_path, damaged=30), {"collate_fn": shades, "shuffle": False}, []
    with Loader(data, 4, **options) as loader:
        trained += [shade for batch in islice(loader, 2) for shade in batch]
        state = loader.state_dict()
        with pytest.raises(DataError, match=r"(?s)Cannot read row 30 of \S+/a\.\w+: Unidentified.*skip_bad_units"):
            list(loader)
    with Loader(data, 1, skip_bad_units=True, **options) as loader:
        loader.load_state_dict(state)
        with pytest.raises(StateError, match="revise_at=8"):
            list(loader)
    with Loader(data, 1, skip_bad_units=True, revise_at=8, **options) as loader:
        loader.load_state_dict(state)
        assert trained + [shade for (shade,) in loader] == list(range(30))
