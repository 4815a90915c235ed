"""Rows and batches in memory."""

from typing import Any

import pyarrow as pa

type Rows = pa.Table | list[Any]
"""Consecutive rows. A table stays in Arrow form until it is batched; a list holds the rows as users see them."""
