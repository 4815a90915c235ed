import gc
import os
from unittest import mock

import pytest

from tests.transformers.jobs import forget_accelerate


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in the process and its environment, from where they would reach other tests."""
    with mock.patch.dict(os.environ):
        yield
    forget_accelerate()
    gc.unfreeze()
