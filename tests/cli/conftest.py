import json
from dataclasses import dataclass

import pytest

from examples.demo_corpus import write_corpus
from samestep.cli import main
from samestep.hooks.framework import frameworks


@dataclass
class Command:
    """Calls `samestep` in this process. A dict among the words is written to a file first."""

    folder: object
    capture: object

    def __call__(self, *words):
        for number, word in enumerate(words := list(words)):
            if isinstance(word, dict):
                words[number] = self.folder / f"argument{number}.json"
                words[number].write_text(json.dumps(word))
        self.capture.readouterr()
        return main(list(map(str, words))), *self.capture.readouterr()

    def text(self, *words):
        status, out, err = self(*words)
        assert status == 0, err
        return out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"))

    def error(self, *words):
        status, out, err = self(*words)
        assert (status, out) == (1, "") and err.count("\n") == 1 and "Traceback" not in err and "--debug" not in err, (
            err
        )
        return err


@pytest.fixture
def cli(tmp_path, capsys):
    return Command(tmp_path, capsys)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def with_entry_point(target):
        (info := tmp_path / "site/toy_trainer-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-trainer\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[samestep.frameworks]\ntoy = {target}\n")
        monkeypatch.syspath_prepend(info.parent)
        frameworks.cache_clear()

    yield with_entry_point
    frameworks.cache_clear()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder)
    return folder
