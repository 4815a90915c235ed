"""Turns conversations, and prompts with their completions, into token ids and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samestep.errors import ConfigError
from samestep.order.packing import Pack
from samestep.rows import Rows
from samestep.rows.labels import IGNORED_LABEL
from samestep.rows.spans import list_array
from samestep.sources import Stream
from samestep.transforms.answers import render_with_answers
from samestep.transforms.conversations import (
    BESIDE,
    Completion,
    Conversation,
    Malformed,
    as_written,
    read_row,
    require_usual_answers,
)
from samestep.transforms.encoders import Encoded, RustEncoder, Snapshot, Span, Spanned
from samestep.transforms.metadata import with_metadata
from samestep.transforms.templates import Templates, Unusable
from samestep.transforms.text import IDS
from samestep.transforms.transform import BadRow, Transform

TRAIN_ON = ("assistant", "last", "all")
IS_CHAT = "samestep.is_chat"
"""A column that tells packing to keep these rows whole, even if all of their tokens are trained on."""
_LEFT_OUT: Encoded = np.zeros(1, np.int32), []
"""The packer counts a row only if it has a token."""


def holds_chat(stream: Stream) -> bool:
    return any("chat_template" in identity for identity in stream.transforms)


class TokenizeChat(Transform):
    """With `pack`, other columns are dropped, and a row with nothing to train on is left to the packer."""

    def __init__(
        self, tokenizer: Snapshot, templates: Templates, columns: tuple[str, ...], train_on: str, pack: Pack | None
    ) -> None:
        if not isinstance(tokenizer.encoder, RustEncoder):
            raise ConfigError(
                f"The tokenizer {tokenizer.name!r} cannot tell which characters a token stands for, and loss masks "
                "need that. Use one that the `tokenizers` library backs."
            )
        if tokenizer.sanitizes:
            raise ConfigError(
                f"The tokenizer {tokenizer.name!r} sets sanitize_control_tokens, with which transformers gives no "
                "loss masks. Load or save it with sanitize_control_tokens=False."
            )
        self._encoder, self._templates = tokenizer.encoder, templates
        self._columns, self._train_on, self._pack = columns, train_on, pack

    def identity(self) -> dict[str, Any]:
        return {
            "tokenizer": self._encoder.digest,
            "chat_template": self._templates.digest,
            "columns": list(self._columns),
            "train_on": self._train_on,
            "cut_anywhere": bool(self._pack and self._pack.method == "concat"),
        }

    def apply(self, rows: Rows) -> Rows:
        written = [self._write(number, row) for number, row in enumerate(as_written(rows, self._columns))]
        encoded = zip(written, self._encoder.encode_bare([text for text, _ in written]), strict=True)
        found = [self._framed(*each) if is_plain else each for (_, is_plain), each in encoded]
        found = [each if len(each[0]) else _LEFT_OUT for each in found]
        ids, lengths = np.concatenate([ids for ids, _ in found]), np.array([len(ids) for ids, _ in found])
        labels, first = np.full_like(ids, IGNORED_LABEL), 0
        for own, spans in found:
            for start, stop in spans:
                labels[first + start : first + stop] = own[start:stop]
            first += len(own)
        made = {IDS: list_array(ids, lengths), "labels": list_array(labels, lengths)}
        if self._pack:
            return pa.table(made | {IS_CHAT: np.ones(len(found), bool)})
        return with_metadata(made, rows, without=(*self._columns, *BESIDE))

    def _write(self, number: int, row: Mapping[str, Any]) -> tuple[Spanned, bool]:
        """A row's text with the stretches of it that are trained on, and whether it is a plain document."""
        try:
            content = read_row(row, self._columns)
            if isinstance(content, Completion):
                text = content.prompt + content.completion
                spans = [(len(content.prompt), len(text))]
            else:
                text, spans = self._conversation(content)
                if not (self._pack or any(start < stop for start, stop in spans)):
                    raise Malformed("has no message of the role 'assistant' to train on")
            text.encode()  # The tokenizers' own error does not say what is wrong.
        except Malformed as error:
            raise BadRow(number, f"{error}. Repair such rows, or filter them out.", damaged=True) from None
        except UnicodeError as error:
            problem = f"has text that is not valid Unicode ({error}). Repair such rows, or filter them out."
            raise BadRow(number, problem, damaged=True) from None
        except Unusable as error:
            problem = (
                f"cannot be trained on with {self._templates.name}: {error}. Change the row, or name a template that "
                "fits as chat_template. In a template, {% generation %} tags can say where the answers are."
            )
            raise BadRow(number, problem, damaged=False) from None
        return (text, spans), isinstance(content, Completion)

    def _conversation(self, conversation: Conversation) -> Spanned:
        messages, arguments, prompt = conversation
        wanted = [n for n, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
        wanted = [number for number in wanted if number >= prompt][-1 if self._train_on == "last" else 0 :]
        template = self._templates.choose(arguments)
        if self._train_on == "all" and messages:
            (text,) = template.render(messages)
            return text, [(0, len(text))]
        require_usual_answers(messages)
        # The template may refuse a row without an answer.
        return render_with_answers(template, messages, wanted) if wanted else ("", [])

    def _framed(self, ids: NDArray[np.int32], spans: list[Span]) -> Encoded:
        """One document, with the start and end tokens that its text does not have already."""
        before, after = self._encoder.frame
        before = [] if ids[: len(before)].tolist() == before else before
        after = [] if spans and ids[-len(after) :].tolist() == after else after
        start = 0 if self._train_on == "all" else len(before) + (spans[0][0] if spans else len(ids))
        ids = np.concatenate([before, ids, after]).astype(np.int32)
        return ids, [(start, len(ids))]
