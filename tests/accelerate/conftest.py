from tests.transformers.conftest import fresh_accelerate  # noqa: F401
