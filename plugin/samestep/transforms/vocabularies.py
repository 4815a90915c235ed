"""Recognises the kinds of tokenizer.json on which the tests show `fastokens` equal to `tokenizers`."""

from itertools import chain
from typing import Any

# The patterns by which byte-level tokenizers split words. The tests compare the engines on each of them.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
FAST_PATTERNS = {
    "Llama 3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "Qwen 2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}

SPACE_MARK = "\u2581"
"""What stands for a space in a SentencePiece vocabulary."""
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_GEMMA_SPLITTER = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def is_byte_level(spec: dict[str, Any]) -> bool:
    """Whether this is byte-level BPE that splits words in a known way."""
    model, splitter = spec["model"], spec["pre_tokenizer"] or {}
    *splits, last = splitter.get("pretokenizers") or [splitter]
    known = [
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in FAST_PATTERNS.values()
    ]
    return (
        model["type"] == "BPE"
        and not any(
            model[name] for name in ("unk_token", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
        )
        and spec["normalizer"] in (None, {"type": "NFC"})
        and last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and (not splits if last["use_regex"] else splits in known)
    )


def is_like_gemma(spec: dict[str, Any]) -> bool:
    """Whether this is SentencePiece's BPE with a normalizer that marks the spaces."""
    return (
        spec["normalizer"] == MARK_SPACES
        and spec["pre_tokenizer"] in (None, _GEMMA_SPLITTER)
        and _falls_back_to_bytes(spec["model"])
    )


def is_like_llama_2(spec: dict[str, Any]) -> bool:
    """Whether this is SentencePiece's BPE with a pre-tokenizer that marks the spaces, and splits nothing."""
    splitter = spec["pre_tokenizer"] or {}
    return (
        spec["normalizer"] is None
        and [splitter.get(name) for name in ("type", "replacement", "split")] == ["Metaspace", SPACE_MARK, False]
        and _falls_back_to_bytes(spec["model"])
    )


def _falls_back_to_bytes(model: dict[str, Any]) -> bool:
    if model["type"] != "BPE" or not model["byte_fallback"]:
        return False
    vocabulary, byte_tokens = model["vocab"], [f"<0x{byte:02X}>" for byte in range(256)]
    return (
        not any(model[name] for name in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
        # It can spell every text, so the unknown token plays no part.
        and all(token in vocabulary or (n < 128 and chr(n) in vocabulary) for n, token in enumerate(byte_tokens))
        # `fastokens` takes a token with a character that is no token for a whole word, though no merge can make it.
        and vocabulary.keys() >= set("".join(vocabulary))
        # It also cuts a text between characters that no token joins, which overlooks merges of byte tokens.
        and set(byte_tokens).isdisjoint(chain.from_iterable(model["merges"]))
    )
