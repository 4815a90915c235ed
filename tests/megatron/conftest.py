import os

import pytest

from tests.megatron.launch import Launcher, Remote


def pytest_collection_modifyitems(config, items):
    """Cases marked `wide` are left to `make test-megatron`."""
    if not os.environ.get("MEGATRON_WIDE"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("wide")])
        items[:] = [item for item in items if not item.get_closest_marker("wide")]


@pytest.fixture(scope="session")
def megatron(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("megatron"))
    launcher.call(1, Remote("data.write_files"))
    yield launcher
    launcher.close()
