from tests.cli.conftest import cli  # noqa: F401
from tests.transformers.conftest import fresh_accelerate  # noqa: F401
