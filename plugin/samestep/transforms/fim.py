"""Fill-in-the-middle: moves the middle of a document to its end, so that a model learns to fill gaps."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_intdigest

from samestep.errors import ConfigError
from samestep.rows import Rows
from samestep.rows.labels import MASKS
from samestep.rows.spans import list_array
from samestep.transforms.encoders import RustEncoder, open_tokenizer
from samestep.transforms.metadata import with_metadata
from samestep.transforms.text import IDS, KeepIds, TokenizeText, ids_of
from samestep.transforms.transform import BadRow, Transform

_KNOWN_SENTINELS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)
_MARKERS = tuple(f"\U0010fffdsamestep-{part}-7c1e94d2b05a\U0010fffd" for part in ("prefix", "suffix", "middle"))
"""What the sentinels are called while text is encoded, so that their real names in a text stay text."""


class FillInTheMiddle(Transform):
    """Gives `input_ids`. Text is cut between characters and then tokenized, and ids are cut between tokens."""

    reads_other_columns = False

    def __init__(
        self,
        tokenizer: Any,
        rate: float = 0.5,
        spm_rate: float = 0.5,
        sentinels: Sequence[str] | None = None,
        column: str | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self._rate, self._spm_rate = _share("rate", rate), _share("spm_rate", spm_rate)
        encoder = open_tokenizer(tokenizer).encoder
        if not isinstance(encoder, RustEncoder):
            raise ConfigError('"fim" needs a tokenizer that the `tokenizers` library backs. Use one of those.')
        names = _sentinels(encoder.added_tokens, sentinels)
        self._sentinels = [encoder.added_tokens[name] for name in names]
        self._digest, self._frame, self._column, self._seed = encoder.digest, encoder.frame, column, 0
        renamed = encoder.renamed(dict(zip(names, _MARKERS, strict=True)))
        self._text, self._of_parts = TokenizeText(renamed, column or "text"), renamed.without_added_space()
        self._check = KeepIds(vocab_size or encoder.vocab_size)

    def identity(self) -> dict[str, Any]:
        own = {"transform": "fim", "rate": self._rate, "spm_rate": self._spm_rate, "sentinels": self._sentinels}
        # Under another seed a document has other tokens, so a revision must not go on in the middle of it.
        return own | {"seed": self._seed, "tokenizer": self._digest, "text_column": self._column}

    def for_pass(self, seed: int) -> Transform:
        own = copy.copy(self)
        own._seed = seed
        return own

    def apply(self, rows: Rows) -> Rows:
        first = rows[0] if isinstance(rows, list) else dict.fromkeys(rows.column_names)
        if not isinstance(first, Mapping) or IDS not in first or (self._column or "text") in first:
            return self._text.with_ids(rows, self._encoded(list(map(self._of_text, self._text.checked_texts(rows)))))
        if marks := [name for name in ("labels", *MASKS) if name in first]:
            raise BadRow(0, f'has the column {marks[0]!r}, which "fim" cannot keep. Remove "fim".', damaged=False)
        if (spans := ids_of(self._check.apply(rows))) is None:
            raise BadRow(0, f'has no list of ids in {IDS!r}, which "fim" needs.', damaged=False)
        changed = list(map(self._of_row, np.split(spans.joined().astype("<i4"), spans.lengths.cumsum()[:-1])))
        ids: pa.Array = list_array(np.concatenate(changed), np.array(list(map(len, changed))))
        return with_metadata({IDS: ids}, rows, without=[])

    def _of_text(self, text: str) -> str:
        parts = self._rearranged(text, text.encode(), _MARKERS)
        return text if parts is None else "".join(parts)

    def _encoded(self, texts: list[str]) -> pa.Array:
        whole = self._text.encoder
        if self._of_parts is whole:
            return whole.encode(texts)
        encoders = (self._of_parts if text.startswith(_MARKERS[0]) else whole for text in texts)
        return pa.concat_arrays([encoder.encode([text]) for encoder, text in zip(encoders, texts, strict=True)])

    def _of_row(self, ids: Any) -> Any:
        """A row may hold several documents, as those of bare tokens do. No middle may reach into another one."""
        ends = np.flatnonzero(ids[:-1] == self._frame[1][-1]) + 1
        return np.concatenate(list(map(self._of_ids, np.split(ids, ends))))

    def _of_ids(self, ids: Any) -> Any:
        """The tokenizer's start and end tokens stay where they are."""
        before, after = self._frame
        start = len(before) * (ids[: len(before)].tolist() == before)
        stop = len(ids) - len(after) * (ids[start:][-len(after) :].tolist() == after)
        parts = self._rearranged(ids[start:stop], ids.tobytes(), np.array(self._sentinels, np.int32)[:, None])
        return ids if parts is None else np.concatenate([ids[:start], *parts, ids[stop:]])

    def _rearranged(self, document: Any, content: bytes, sentinels: Any) -> list[Any] | None:
        """The draws follow from the content, so a document gets the same ones wherever in a pass it is read."""
        bits = xxh3_128_intdigest(content, self._seed)
        chosen, form, *places = ((bits >> shift & 0xFFFFFFFF) / 2**32 for shift in (0, 32, 64, 96))
        if chosen >= self._rate or not len(document):
            return None
        start, stop = sorted(int(place * (len(document) + 1)) for place in places)
        prefix, middle, suffix = document[:start], document[start:stop], document[stop:]
        before_prefix, before_suffix, before_middle = sentinels
        if form < self._spm_rate:
            return [before_prefix, before_suffix, suffix, before_middle, prefix, middle]
        return [before_prefix, prefix, before_suffix, suffix, before_middle, middle]


def _share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ConfigError(f'The {name!r} of "fim" must be a number from 0 to 1, but is {value!r}.')
    return float(value)


def _sentinels(added_tokens: dict[str, int], given: Any) -> Sequence[str]:
    form = 'the tokens before the prefix, the suffix and the middle, as in ["<fim_prefix>", "<fim_suffix>", ...]'
    adding = "Add them with tokenizer.add_special_tokens() if it has none."
    if given is None:
        if len(found := [each for each in _KNOWN_SENTINELS if added_tokens.keys() >= set(each)]) != 1:
            raise ConfigError(f'"fim" cannot tell the tokenizer\'s sentinels. Set "sentinels" to {form}. {adding}')
        return found[0]
    if not isinstance(given, list | tuple) or not len(given) == len({e for e in given if isinstance(e, str)}) == 3:
        raise ConfigError(f'The "sentinels" of "fim" must be three: {form}.')
    if missing := [name for name in given if name not in added_tokens]:
        raise ConfigError(f"The sentinels {missing} are not among the tokenizer's added tokens. {adding}")
    return given
