import datasets
import pytest
from datasets.iterable_dataset import SkipExamplesIterable

from samestep_adapters.datasets.internals import BEFORE_5_1
from tests.adapters.datasets.support import write


@pytest.fixture(scope="package", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        patch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
        if BEFORE_5_1:
            patch.setattr(SkipExamplesIterable, "_iter_arrow", _skip_tables)
        yield


def _skip_tables(node):
    """Mends the oracle: in old releases, `skip(n)` skips fewer than n rows if its first table has fewer."""
    left = node.n
    for key, table in node.ex_iterable.iter_arrow():
        if left < len(table):
            yield key, table.slice(left)
        left = max(left - len(table), 0)


@pytest.fixture(scope="package")
def corpus(tmp_path_factory):
    """The same 87 rows in four uneven files of each format."""
    folder = tmp_path_factory.mktemp("corpus")
    for number, count in enumerate([23, 1, 47, 16]):
        rows = [{"id": 100 * number + row, "text": f"row {row} of {number}"} for row in range(count)]
        for suffix in "parquet", "jsonl", "csv", "txt":
            write(folder / f"{number}.{suffix}", rows, row_group_size=10)
    return folder
