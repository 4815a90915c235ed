"""Runs a transformers tokenizer on the cheapest engine that is known to give the same ids."""

import copy
import json
import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from samestep.errors import ConfigError
from samestep.order.arrays import Ints, offsets_of
from samestep.transforms.vocabularies import MARK_SPACES, SPACE_MARK, is_byte_level, is_like_gemma, is_like_llama_2

# Saved states hold a digest of this text's ids, so it must never change.
_PROBE = "Don't  STOP: 1234567.89 caf\xe9 cafe\u0301 \ufb01\uff21 \u0416\u4e2d\u6587\U0001f600\r\n\n\tif (xY_z)//  "

Span = tuple[int, int]
Spanned = tuple[str, list[Span]]
Encoded = tuple[NDArray[np.int32], list[Span]]
"""A text's ids, and some stretches of them."""

_in_use: "WeakValueDictionary[Any, Encoder]" = WeakValueDictionary()
_by_name: "WeakValueDictionary[Any, Snapshot]" = WeakValueDictionary()


class Encoder(ABC):
    """A snapshot of a tokenizer, which ends each document with the end-of-document token."""

    digest: str
    """Tells this tokenizer from others, wherever it is kept and however a library release writes it down."""
    vocab_size: int
    """One more than the largest id."""

    @abstractmethod
    def encode(self, texts: list[str]) -> pa.ListArray: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def _digest(self, *tables: Any) -> str:
        # Normalizers and splitters count by what they do: their serialized form changes between releases.
        return xxhash.xxh3_64_hexdigest(json.dumps([*tables, self.encode([_PROBE])[0].as_py()]).encode())


@dataclass(frozen=True)
class Snapshot:
    """All that is needed of a tokenizer. Later changes to the tokenizer do not reach it."""

    name: str
    encoder: Encoder
    templates: dict[str, str]
    special_tokens: dict[str, Any]
    sanitizes: bool


def open_encoder(tokenizer: Any) -> Encoder:
    return open_tokenizer(tokenizer).encoder


def open_tokenizer(tokenizer: Any) -> Snapshot:
    """Of a hub name, a folder or a loaded tokenizer. Sources with the same tokenizer get the same encoder."""
    if not isinstance(tokenizer, str | os.PathLike):
        return _snapshot(tokenizer)
    name = os.fspath(tokenizer)
    files = sorted(Path(name).resolve().iterdir()) if name and Path(name).is_dir() else []
    key = (name, *((file, file.stat().st_mtime_ns) for file in files if file.is_file()))
    snapshot = _by_name[key] = _by_name.get(key) or _snapshot(_load(name))
    return snapshot


def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ConfigError(f"Tokenizing needs samestep's `tokenizers` extra. Install it. {error}") from error
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(
            f"Cannot load the tokenizer {name!r}. Give a hub name, or a folder from tokenizer.save_pretrained(); "
            f"a tokenizer that brings its own code must be loaded by the script. Cause: {error}"
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        # From a model's config alone, transformers makes a tokenizer that turns every text into nothing.
        raise ConfigError(f"The tokenizer {name!r} has no vocabulary. Add its files with tokenizer.save_pretrained().")
    return tokenizer


def _snapshot(tokenizer: Any) -> Snapshot:
    encoder, templates = _encoder(tokenizer), tokenizer.chat_template or {}
    return Snapshot(
        tokenizer.name_or_path or type(tokenizer).__name__,
        encoder,
        {"default": templates} if isinstance(templates, str) else dict(templates),
        dict(tokenizer.special_tokens_map),
        bool(getattr(tokenizer, "sanitize_control_tokens", False)),
    )


def _encoder(tokenizer: Any) -> Encoder:
    if not hasattr(tokenizer, "eos_token_id"):
        raise ConfigError(
            f"tokenizer must be a hub name, a folder or a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise ConfigError("The tokenizer has no eos_token or sep_token to end documents with. Set its eos_token.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        return PythonEncoder(tokenizer, end)
    backend, split_special = tokenizer.backend_tokenizer, bool(tokenizer.split_special_tokens)
    text = backend.to_str()
    key = (xxhash.xxh3_128_digest(text.encode()), end, split_special)
    if (encoder := _in_use.get(key)) is None:
        spec = json.loads(text) | {"truncation": None, "padding": None, "post_processor": _frame(backend, end)}
        if spec["model"].get("dropout"):
            raise ConfigError("The tokenizer has BPE dropout, whose draws a resume cannot repeat. Turn dropout off.")
        encoder = _in_use[key] = _cheapest(spec, split_special)
    return encoder


def _cheapest(spec: dict[str, Any], split_special: bool) -> Encoder:
    kinds = (is_byte_level, ByteLevelEncoder), (is_like_llama_2, MetaspaceEncoder), (is_like_gemma, FastEncoder)
    for fits, kind in kinds:
        if fits(spec):
            with suppress(ValueError):  # `fastokens` cannot load some vocabularies, such as one with gaps in its ids.
                return kind(spec, split_special)
    return RustEncoder(spec, split_special)


class PythonEncoder(Encoder):
    """A tokenizer that `tokenizers` does not back."""

    def __init__(self, tokenizer: Any, end: int) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._end = [] if tokenizer.encode("")[-1:] == [end] else [end]
        vocabulary = tokenizer.get_vocab()
        self.digest, self.vocab_size = self._digest(sorted(vocabulary.items())), max(vocabulary.values()) + 1

    def encode(self, texts: list[str]) -> pa.ListArray:
        return _from_lists(self._tokenizer.encode(text, verbose=False) + self._end for text in texts)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))


class RustEncoder(Encoder):
    """Runs the content of a tokenizer.json on `tokenizers`."""

    def __init__(self, spec: dict[str, Any], split_special: bool) -> None:
        self._spec, self._split_special = json.dumps(spec), split_special
        frame = [int(part.get("SpecialToken", {"id": -1})["id"]) for part in spec["post_processor"]["single"]]
        self.frame = frame[: frame.index(-1)], [each for each in frame[frame.index(-1) :] if each >= 0]
        """The ids before and after a document's own."""
        vocabulary = spec["model"]["vocab"]
        self.added_tokens = {token["content"]: token["id"] for token in spec["added_tokens"]}
        ids = vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
        self.vocab_size = max([*ids, *self.added_tokens.values()]) + 1
        self.digest = self._digest(
            sorted(vocabulary.items()) if isinstance(vocabulary, dict) else [[t, round(s, 4)] for t, s in vocabulary],
            [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"].get("merges", [])],
            sorted((token["id"], token["content"]) for token in spec["added_tokens"]),
            split_special,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tokenizer", "_fastokens")}

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer, models

        tokenizer = Tokenizer.from_str(self._spec)
        if isinstance(tokenizer.model, models.Unigram):
            # Its JSON parser loses the last bit of some scores, which then break ties another way.
            model = json.loads(self._spec)["model"]
            tokenizer.model = models.Unigram([*map(tuple, model["vocab"])], model["unk_id"], model["byte_fallback"])
        tokenizer.encode_special_tokens = self._split_special
        return tokenizer

    def encode(self, texts: list[str]) -> pa.ListArray:
        # One by one: a batch would start a thread pool, which does not survive the fork of a worker.
        return _from_lists(self._tokenizer.encode(text).ids for text in texts)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def renamed(self, names: dict[str, str]) -> "RustEncoder":
        """With some added tokens under other names, which always match. Their old names are then plain text."""
        spec = json.loads(self._spec)
        for token in spec["added_tokens"]:
            if token["content"] in names:
                token |= {"content": names[token["content"]], "special": False, "normalized": False}
                token |= dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
        if isinstance(vocabulary := spec["model"]["vocab"], dict):
            spec["model"]["vocab"] = {names.get(token, token): number for token, number in vocabulary.items()}
        else:
            spec["model"]["vocab"] = [[names.get(token, token), score] for token, score in vocabulary]
        return type(self)(spec, self._split_special)

    def without_added_space(self) -> "RustEncoder":
        """Some tokenizers put a space before the text that follows an added token. This one does not."""
        spec = json.loads(self._spec)
        normalizer, splitter = spec["normalizer"] or {}, spec["pre_tokenizer"] or {}
        if kept := [each for each in normalizer.get("normalizers", ()) if each["type"] != "Prepend"]:
            normalizer["normalizers"] = kept
        if splitter.get("prepend_scheme") == "always":
            splitter["prepend_scheme"] = "first"
        elif splitter.get("add_prefix_space"):
            splitter["add_prefix_space"] = False
        return self if json.dumps(spec) == self._spec else RustEncoder(spec, self._split_special)

    def encode_bare(self, texts: list[Spanned]) -> list[Encoded]:
        """The ids with no token added, and for each span of characters the span of the tokens that overlap it."""
        return [self._with_offsets(text, spans) for text, spans in texts]

    def _with_offsets(self, text: str, spans: list[Span]) -> Encoded:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        return np.array(encoding.ids, np.int32), _overlapping(starts, ends, spans)


class FastEncoder(RustEncoder):
    """Encodes on `fastokens`, with no Python object per token."""

    @cached_property
    def _fastokens(self) -> Any:
        # Its default is up to 32 threads in every worker of every rank, each with a cache of its own.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        from fastokens import Tokenizer

        return Tokenizer.from_json_str(self._fast_spec())

    def _fast_spec(self) -> str:
        return self._spec

    def encode(self, texts: list[str]) -> pa.ListArray:
        ids, ends = self._fastokens.encode_batch_flat(texts, True, self._split_special)
        return pa.ListArray.from_arrays(pa.array(np.frombuffer(ends, "<i8"), pa.int32()), np.frombuffer(ids, "<i4"))


class MetaspaceEncoder(FastEncoder):
    """`fastokens` lacks the Metaspace pre-tokenizer. On a text without added tokens, a normalizer does the same."""

    def __init__(self, spec: dict[str, Any], split_special: bool) -> None:
        self._adds_space = spec["pre_tokenizer"]["prepend_scheme"] != "never"
        super().__init__(spec, split_special)

    def _fast_spec(self) -> str:
        spec = json.loads(self._spec)
        for token in spec["added_tokens"]:
            # Each must show in the ids wherever the text has it, so that `encode` can tell.
            token |= dict.fromkeys(("special", "normalized", "single_word", "lstrip", "rstrip"), False)
        return json.dumps(spec | {"normalizer": MARK_SPACES, "pre_tokenizer": None})

    @cached_property
    def _is_added(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.vocab_size), list(self.added_tokens.values()))

    def encode(self, texts: list[str]) -> pa.ListArray:
        spaced = [f" {text}" if self._adds_space and text[:1] not in ("", " ", SPACE_MARK) else text for text in texts]
        ids = super().encode(spaced)
        places = np.flatnonzero(self._is_added[ids.values.to_numpy()])
        counts = np.diff(places.searchsorted(ids.offsets.to_numpy()))
        has_added = counts > self._is_added[[*self.frame[0], *self.frame[1]]].sum()
        if not has_added.any():
            return ids
        return _from_lists(
            self._tokenizer.encode(text).ids if again else found.values
            for text, found, again in zip(texts, ids, has_added, strict=True)
        )


class ByteLevelEncoder(FastEncoder):
    """Its tokens spell out the text's bytes, so it can also find spans on `fastokens`."""

    def __init__(self, spec: dict[str, Any], split_special: bool) -> None:
        if not spec["normalizer"] and len({token["normalized"] for token in spec["added_tokens"]}) > 1:
            # `tokenizers` looks for these two kinds of token in turn; `fastokens` does so only behind a normalizer.
            spec = spec | {"normalizer": {"type": "Sequence", "normalizers": []}}
        super().__init__(spec, split_special)
        self._composes = spec["normalizer"] == {"type": "NFC"}
        # In a byte-level vocabulary each character stands for one byte.
        vocabulary, self._bytes = spec["model"]["vocab"], np.zeros(self.vocab_size, np.int32)
        self._bytes[list(vocabulary.values())] = list(map(len, vocabulary))
        self._bytes[list(self.added_tokens.values())] = list(map(_size, self.added_tokens))

    def encode(self, texts: list[str]) -> pa.ListArray:
        _ = self._fastokens  # A tokenizer that it cannot load must not be taken for a text that it refuses.
        try:
            return super().encode(texts)
        except ValueError:
            # It refuses a byte that the vocabulary lacks (SmolLM2's has no 0x04), which `tokenizers` leaves out.
            if texts[1:]:
                return pa.concat_arrays([self.encode([text]) for text in texts])
            return RustEncoder.encode(self, texts)

    def encode_bare(self, texts: list[Spanned]) -> list[Encoded]:
        if (found := self._spelled_out(texts)) is not None:
            return found
        return [self.encode_bare([each])[0] for each in texts] if texts[1:] else super().encode_bare(texts)

    def _spelled_out(self, texts: list[Spanned]) -> list[Encoded] | None:
        """`fastokens` gives no offsets. They follow from the tokens' sizes, if the tokens spell out all of the text."""
        if self._composes and not all(unicodedata.is_normalized("NFC", text) for text, _ in texts):
            return None
        try:
            flat, ends = self._fastokens.encode_batch_flat([text for text, _ in texts], False, self._split_special)
        except ValueError:
            return None
        ids, ends = np.frombuffer(flat, np.int32), np.frombuffer(ends, "<i8")
        offsets, place, in_bytes = offsets_of(self._bytes[ids]), 0, []
        for (text, spans), end in zip(texts, offsets[ends[1:]].tolist(), strict=True):
            in_bytes.append([(place + _size(text[:a]), place + _size(text[:b])) for a, b in spans if a < b])
            if (place := place + _size(text)) != end:  # An added token has swallowed white space.
                return None
        found = iter(_overlapping(offsets[:-1], offsets[1:], [span for spans in in_bytes for span in spans]))
        return [
            (ids[first:end], [(start - first, stop - first) for start, stop in islice(found, len(spans))])
            for (first, end), spans in zip(pairwise(ends.tolist()), in_bytes, strict=True)
        ]


def _size(text: str) -> int:
    return len(text if text.isascii() else text.encode())


def _overlapping(starts: Ints, ends: Ints, spans: list[Span]) -> list[Span]:
    firsts, lasts = np.array([(a, b) for a, b in spans if a < b], np.int64).reshape(-1, 2).T
    return list(zip(ends.searchsorted(firsts, "right").tolist(), starts.searchsorted(lasts).tolist(), strict=True))


def _from_lists(documents: Iterable[Any]) -> pa.ListArray:
    return pa.array([np.array(ids, np.int32) for ids in documents], pa.list_(pa.int32()))


def _frame(backend: Any, end: int) -> dict[str, Any]:
    """A post-processor that puts the tokenizer's own special tokens around a document, and `end` last."""
    from tokenizers import Tokenizer, models

    document = 2**31 - 1
    encoding = Tokenizer(models.WordLevel({"a": document}, "a")).encode("a")
    ids = (backend.post_processor.process(encoding) if backend.post_processor else encoding).ids
    ids = ids if ids[-1] == end else [*ids, end]
    template = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if each == document
        else {"SpecialToken": {"id": str(each), "type_id": 0}}
        for each in ids
    ]
    tokens = {str(each): {"id": str(each), "ids": [each], "tokens": [str(each)]} for each in ids if each != document}
    return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": tokens}
