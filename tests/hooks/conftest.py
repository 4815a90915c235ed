from tests.cli.conftest import cli, install  # noqa: F401
