"""Finds the `"samestep"` section in a DeepSpeed config, which Trainer reads too."""

import difflib
from collections.abc import Mapping
from typing import Any

from samestep.config.model import SECTION
from samestep.errors import ConfigError


def has_section(document: Mapping[str, Any]) -> bool:
    """Whether a DeepSpeed config turns the plugin on. DeepSpeed would ignore a misspelt section, so that is refused."""
    if SECTION not in document:
        for name in map(str, document):
            if difflib.SequenceMatcher(None, name.lower(), SECTION).ratio() > 0.85 and name[0].isalpha():
                raise ConfigError(f"Unknown key {name!r} in the DeepSpeed config. Did you mean {SECTION!r}?")
    return SECTION in document
