import pytest

from samestep import StateError
from samestep.megatron.saved import FILE_NAME, MegatronRecord, read_state, written_around


def save(root, name, position):
    with written_around(root / name, MegatronRecord(consumed_train_samples=position, train={"position": position})):
        assert not list(root.glob(f"{name}/*")), "Megatron must find no file of ours in its folder"


def test_the_root_gives_the_state_of_the_iteration_that_megatron_calls_complete(tmp_path):
    for name, position in (("iter_0000003", 24), ("iter_0000006", 48), ("release", 7)):
        save(tmp_path, name, position)
    assert read_state(tmp_path) is None
    assert read_state(str(tmp_path / "iter_0000006")) == {"position": 48}
    for latest, position in (("3\r\n", 24), ("release", 7)):
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(latest)
        assert read_state(tmp_path) == {"position": position}


def test_a_second_save_of_an_iteration_replaces_the_state(tmp_path):
    save(tmp_path, "iter_0000003", 24)
    save(tmp_path, "iter_0000003", 12)
    assert read_state(tmp_path / "iter_0000003") == {"position": 12}


def test_other_folders_hold_no_state(tmp_path):
    assert read_state(tmp_path) is None and read_state(tmp_path / "missing") is None


@pytest.mark.parametrize("name", ["iter_0000003/samestep.json", "samestep-iter_0000003.json"])
def test_a_file_of_the_first_format_still_opens(tmp_path, name):
    (tmp_path / "iter_0000003").mkdir()
    (tmp_path / name).write_text(
        '{"format": 1, "kind": "megatron", "consumed_train_samples": 24, "train": {"position": 24}, "valid": null, '
        '"checksum": "0aa808e688aad4ad"}'
    )
    assert read_state(tmp_path / "iter_0000003") == {"position": 24}


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace("24", "25"), lambda text: "[]"])
def test_a_damaged_file_is_named(tmp_path, damage):
    save(tmp_path, "iter_0000003", 24)
    file = tmp_path / "iter_0000003" / FILE_NAME
    file.write_text(damage(file.read_text()))
    with pytest.raises(StateError, match=r"iter_0000003/samestep\.json"):
        read_state(file.parent)


def test_a_damaged_tracker_is_named(tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("../elsewhere")
    with pytest.raises(StateError, match="should hold an iteration"):
        read_state(tmp_path)
