"""Finds the columns of images, sound and video, which stay encoded until a batch is made of them."""

import copy
from collections.abc import Iterator
from typing import Any

from datasets import Features, Json
from datasets.features.features import require_decoding

from samestep_adapters.datasets.internals import Node, kind, reads_folder, walk


def media_of(features: Any, root: Node) -> Features:
    """JSON also needs decoding, but transforms need its values, and decoding does not make it much larger.

    The rows of an image folder hold only paths. Those files are loaded by the readers, which can retry.
    """
    if any(kind(each) == "leaf" and reads_folder(each) for each in walk(root)):
        return Features()
    return Features(
        {
            name: feature
            for name, feature in (features or {}).items()
            if require_decoding(feature) and not any(isinstance(leaf, Json) for leaf in _leaves(feature))
        }
    )


def left_encoded(features: Features, media: Features) -> Features:
    encoded = copy.deepcopy(dict(media))
    for leaf in filter(require_decoding, _leaves(encoded)):
        leaf.decode = False
    return Features({**features, **encoded})


def _leaves(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict):
        for each in feature.values():
            yield from _leaves(each)
    else:
        yield from _leaves(feature.feature) if hasattr(feature, "feature") else [feature]
