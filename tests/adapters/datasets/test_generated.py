"""Folders of images, WebDataset and generators, which `datasets`' own code reads."""

import itertools
import shutil

import datasets
import pytest
from PIL import Image

from samestep import Loader
from samestep.config.source import SourceConfig
from samestep.errors import StateError
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import check_marks, read_all, write, write_tar


@pytest.fixture
def images(tmp_path):
    for shade in range(60):
        (folder := tmp_path / "images" / f"class{shade // 20}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), shade).save(folder / f"{shade}.png")
    return tmp_path / "images"


def load_images(folder):
    return datasets.load_dataset("imagefolder", data_dir=str(folder), split="train", streaming=True)


def shades(rows):
    return [row["image"].getpixel((0, 0)) for row in rows]


def test_an_image_folder_is_shuffled_across_its_classes_and_resumes_after_a_move(images, tmp_path):
    def loader(folder):
        return Loader(load_images(folder), 10, collate_fn=shades, lanes=2, shuffle_buffer=10)

    assert shades(read_all(load_images(images))) == shades(load_images(images))
    unbroken, broken = list(loader(images)), loader(images)
    assert sorted(itertools.chain(*unbroken)) == list(range(60))
    assert {shade // 20 for shade in unbroken[0]} == {0, 1, 2}
    next(iter(broken))
    resumed = loader(moved := shutil.move(images, tmp_path / "moved"))
    resumed.load_state_dict(broken.state_dict())
    assert list(resumed) == unbroken[1:]
    Image.new("L", (9, 9)).save(moved / "class2" / "59.png")
    with pytest.raises(StateError, match=r"class2/59\.png"):
        loader(moved).load_state_dict(broken.state_dict())


def test_metadata_files_are_units_in_the_order_of_their_names(images):
    for folder in images.iterdir():
        write(folder / "metadata.jsonl", [{"file_name": path.name, "n": 1} for path in folder.iterdir()])
    stream = open_data(load_images(images))
    assert stream.matches({"pipeline": "folder", "units": 3})
    assert [name for name, _ in stream.files()] == [f"class{number}/metadata.jsonl" for number in range(3)]
    assert sorted(shades(read_all(stream))) == list(range(60))


def test_webdataset_passes_over_an_empty_shard_and_casts_no_value(tmp_path):
    def source(**arguments):
        return SourceConfig(path="webdataset", data_files=f"{tmp_path}/*.tar", **arguments)

    rows = [{"codes": [number], "score": 0.5} for number in range(9)]
    write_tar(tmp_path / "a.tar", rows)
    (tmp_path / "b.tar").touch()
    assert [row["json"] for row in read_all(source())] == rows
    check_marks(source(), size=2)
    write_tar(tmp_path / "c.tar", other := [{"codes": ["007"], "score": 1, "rare": {"a": None}}])
    assert repr([row["json"] for row in read_all(source())]) == repr(rows + other)
    assert len(read_all(source(columns=["__key__"]))) == 10
    assert [row["json"] for row in read_all(source(features={"json": {"_type": "Json"}}))] == rows + other


def test_a_generator_may_fill_one_dict_again_and_again():
    def generate():
        row = {}
        for row["id"] in range(20):
            yield row

    assert read_all(datasets.IterableDataset.from_generator(generate)) == [{"id": number} for number in range(20)]
